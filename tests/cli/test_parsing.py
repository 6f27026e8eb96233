"""A command that needs no Trainer does without Lightning, and gives what it gives with one."""

import inspect
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from commands import QUIET, REPOSITORY, SMALL, child_environment, predictions, read_json, run
from pytorch_lightning import Trainer

from magna_scale.cli.parsing import parse
from magna_scale.cli.trainer_config import TrainerConfig
from magna_scale.cli.trainer_keys import TRAINER_KEYS

STORED = f"--ckpt_path {REPOSITORY}/tests/stored/v1/run/checkpoints/best.ckpt"


@pytest.mark.slow
def test_scoring_a_checkpoint_imports_only_what_it_runs():
    script = (
        "import sys, magna_scale; from magna_scale.cli import main\n"
        "assert [main([command, *sys.argv[1:]]) for command in ('test', 'predict')] == [0, 0]\n"
        "magna_scale.load(sys.argv[2]).predict(nodes=[1]); print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, *shlex.split(f"{STORED} {QUIET} --out .")]
    modules = set(subprocess.check_output(command, env=child_environment(), text=True).splitlines()[-1].split())
    assert "magna_scale.inference.exact.in_memory" in modules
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
    assert isinstance(parse("test", shlex.split(f"{STORED} {QUIET} {flags}")), TrainerConfig) == needed


def test_the_results_are_the_same_with_a_trainer():
    run(f"fit {SMALL} --model.class_weights '{{3: 2}}' --model.monitor macro_f1 --trainer.default_root_dir run")
    best = f"--ckpt_path run/checkpoints/best.ckpt {QUIET} --model.network.hops 1 --correct_and_smooth.enabled"
    for out, flags in [("plain", ""), ("trainer", "--trainer.precision 32")]:
        run(f"test {best} {flags} --out {out}")
        run(f"predict {best} {flags} --embeddings --out {out}")
    assert read_json("plain/test.json") == read_json("trainer/test.json")
    assert read_json("plain/test.json")["overrides"] == ["model.network.hops was 2 and is now 1"]
    assert predictions("plain/predictions.parquet") == predictions("trainer/predictions.parquet")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "flags",
    [
        "--model.network magna_scale.baselines.GCN --optimizer=SGD",
        "--model.network.class_path magna_scale.baselines.GCN --optimizer '{class_path: SGD}'",
        "--config mine.yaml",
    ],
)
def test_another_class_keeps_the_arguments_that_it_shares_without_a_warning(flags, monkeypatch, capsys):
    monkeypatch.setenv("JSONARGPARSE_DEPRECATION_WARNINGS", "all")
    network = "{class_path: magna_scale.baselines.GCN}"
    Path("mine.yaml").write_text(f"model: {{network: {network}}}\noptimizer: SGD\ndata.tables.unlabelled: ['1e3']\n")
    with pytest.raises(SystemExit):
        run(f"fit {flags} --print_config")
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["model"]["network"]["init_args"]["hidden_channels"], config["optimizer"]["init_args"]["lr"]) == (
        64,
        0.01,
    )
    assert config["data"]["tables"]["unlabelled"] == (["1e3"] if "mine" in flags else None)


def test_the_help_has_lightnings_own_keys_and_defaults():
    defaults = {name: each.default for name, each in inspect.signature(Trainer).parameters.items()}
    assert {name: default for name, (default, _) in TRAINER_KEYS.items()} == defaults


CLUSTER_FILE = "data: {sampler: {class_path: ClusterSampler, init_args: {num_neighbors: [5, 3]}}}"


@pytest.mark.filterwarnings("ignore:(?s).*(Changing class_path|JsonargparseDeprecationWarning)")
@pytest.mark.parametrize(
    ("flags", "file", "expected"),
    [
        ("--config mine.yaml", "data: {sampler: ClusterSampler}", None),
        ("--config mine.yaml", "data.sampler.class_path: ClusterSampler", None),
        ("--data mine.yaml", "sampler: {class_path: ClusterSampler, prior_init_args: keep}", None),
        ("--data.sampler.class_path ClusterSampler", "", None),
        ("--config mine.yaml", CLUSTER_FILE, [5, 3]),
        ("--config mine.yaml --data.sampler.class_path ClusterSampler", CLUSTER_FILE, [5, 3]),
        ("--config mine.yaml --data.sampler.num_neighbors+=1", CLUSTER_FILE, [5, 3, 1]),
        ("--data.sampler.num_neighbors [2] --data.sampler.class_path NeighborSampler", "", [2]),
        (
            "--data.sampler ClusterSampler --data.sampler.num_neighbors [2] --config mine.yaml",
            "data: {sampler: NeighborSampler}",
            [5, 3],
        ),
    ],
)
def test_fan_outs_stay_with_their_sampler(flags, file, expected):
    Path("mine.yaml").write_text(file)
    config = parse("prepare", f"--config arxiv/neighbor {flags}".split())
    assert (
        config.data.sampler.num_neighbors
        == config.settings()["data"]["sampler"]["init_args"]["num_neighbors"]
        == expected
    )
