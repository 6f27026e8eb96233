"""A command that needs no Trainer does without Lightning, and gives what it gives with one."""

import shlex
import subprocess
import sys

import pytest
from commands import QUIET, REPOSITORY, SMALL, child_environment, predictions, read_json, run

from magna_scale.workflows import scoring

STORED = f"--ckpt_path {REPOSITORY}/tests/stored/v1/run/checkpoints/best.ckpt"


@pytest.mark.system
def test_scoring_a_checkpoint_imports_only_what_it_runs():
    script = (
        "import sys, magna_scale; from magna_scale.cli import main\n"
        "assert [main([command, *sys.argv[1:]]) for command in ('test', 'predict')] == [0, 0]\n"
        "magna_scale.load(sys.argv[2]).predict(nodes=[1]); print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, *shlex.split(f"{STORED} {QUIET} --out .")]
    modules = set(subprocess.check_output(command, env=child_environment(), text=True).splitlines()[-1].split())
    assert "magna_scale.inference.exact" in modules
    assert not modules & {"pytorch_lightning", "torchmetrics", "torch_geometric", "matplotlib", "torch._dynamo"}


@pytest.mark.parametrize(
    ("flags", "environment", "needed"),
    [
        ("--model.network.hops 1 --correct_and_smooth.enabled --trainer.devices=1", {}, False),
        ("--trainer.devices 2", {}, True),
        ("--trainer.accelerator cuda", {}, True),
        ("--trainer.precision bf16-mixed", {}, True),
        ("--data.evaluation sampled", {}, True),
        ("--config arxiv/cluster", {}, True),
        ("", {"SLURM_STEP_NUM_TASKS": "2"}, True),
        ("", {"TORCHELASTIC_RUN_ID": "x"}, True),
    ],
)
def test_when_a_trainer_is_needed(monkeypatch, flags, environment, needed):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(scoring, "Predictor", lambda _, __, parser: sys.exit(parser.knows_lightning))
    with pytest.raises(SystemExit) as stopped:
        run(f"test {STORED} {QUIET} {flags}")
    assert stopped.value.code == needed


def test_the_results_are_the_same_with_a_trainer():
    run(f"fit {SMALL} --model.class_weights '{{3: 2}}' --model.monitor macro_f1 --trainer.default_root_dir run")
    best = f"--ckpt_path run/checkpoints/best.ckpt {QUIET} --model.network.hops 1 --correct_and_smooth.enabled"
    for out, flags in [("plain", ""), ("trainer", "--trainer.precision 32")]:
        run(f"test {best} {flags} --out {out}")
        run(f"predict {best} {flags} --embeddings --out {out}")
    assert read_json("plain/test.json") == read_json("trainer/test.json")
    assert read_json("plain/test.json")["overrides"] == ["model.network.hops was 2 and is now 1"]
    assert predictions("plain/predictions.parquet") == predictions("trainer/predictions.parquet")
