"""Running ``magna-scale`` from tests, and reading what it wrote."""

import csv
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import duckdb
import torch

from magna_scale.cli import main

REPOSITORY = Path(__file__).parent.parent
TIMEOUT = 600  # seconds, against a hang
QUIET = "--trainer.accelerator cpu --trainer.enable_progress_bar false"
# Six steps an epoch on the demo graph, with every kind of dropout.
SMALL = (
    f"{QUIET} --auto false "
    "--model.network.hidden_channels 8 --model.network.heads 2 --model.network.hops 2 "
    "--model.network.dropout 0.2 --model.network.input_dropout 0.1 --model.network.edge_dropout 0.2 "
    "--data.sampler.batch_size 512 --trainer.max_epochs 3"
)


def run(command, status=0):
    """In this process."""
    assert main(shlex.split(command)) == status


def child_environment():
    paths = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return {**os.environ, **loopback, "PATH": paths, "PYTHONPATH": str(REPOSITORY / "tests"), "OMP_NUM_THREADS": "1"}


def spawn(command, status=0, launcher=()):
    """In a new interpreter, to the end of all its ranks. Returns what they printed."""
    arguments = [sys.executable, *launcher, "-m", "magna_scale", *shlex.split(command)]
    output = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(arguments, env=child_environment(), timeout=TIMEOUT, **output)
    assert result.returncode != 0 if status is None else result.returncode == status, result.stdout
    return result.stdout


def hook(name, /, **arguments):
    return shlex.quote("--trainer.callbacks+=" + json.dumps({"class_path": f"hooks.{name}", "init_args": arguments}))


def checkpoint(run_dir, name="last"):
    return torch.load(Path(run_dir, "checkpoints", f"{name}.ckpt"), "cpu", weights_only=True)


def read_json(path):
    return json.loads(Path(path).read_text())


def metrics(run_dir):
    return list(csv.DictReader(Path(run_dir, "metrics.csv").read_text().splitlines()))


def predictions(path):
    return duckdb.read_parquet(str(path)).select("COLUMNS(lambda name: name != 'split')").fetchall()


def assert_same_run(actual, expected):
    """Bit for bit: both checkpoints' weights and optimiser states, the metrics and the outcome."""
    for name in ("last", "best"):
        ours, theirs = checkpoint(actual, name), checkpoint(expected, name)
        torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
        states = (saved["optimizer_states"][0]["state"] for saved in (ours, theirs))
        torch.testing.assert_close(*states, rtol=0, atol=0)
        assert (ours["epoch"], ours["global_step"]) == (theirs["epoch"], theirs["global_step"])
    assert metrics(actual) == metrics(expected)
    assert read_json(Path(actual, "run.json")) == read_json(Path(expected, "run.json"))
