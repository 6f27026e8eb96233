PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

# Two workers, whose idle OpenMP threads sleep instead of taking each other's cores.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-system lint docs gpu

install: .venv/installed

demo: .venv/installed
	$(BIN)/magna-scale fit --trainer.default_root_dir runs/demo
	$(BIN)/magna-scale test --ckpt_path runs/demo/checkpoints/best.ckpt

test: .venv/installed-dev
	$(PYTEST) -m "not system"

test-system: .venv/installed-dev
	$(PYTEST) -m system

docs: .venv/installed
	$(BIN)/python docs/reference/generate.py

gpu: .venv/installed-dev
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch finds no CUDA device")'
	$(BIN)/python -m pytest -m triton
	$(BIN)/python benchmarks/gpu.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15) and "The pinned torch needs Python 3.11 to 3.14: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) ".[dev]"
	touch $@
