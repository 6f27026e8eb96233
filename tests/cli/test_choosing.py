"""Commands that name neither a network nor a sampler get settings from their graph."""

import shutil
from pathlib import Path

import pytest
import yaml
from commands import QUIET, REPOSITORY, assert_same_run, hook, metrics, read_json, run
from table_files import learnable, write_rows

from magna_scale.cli.given_keys import GivenKeys
from magna_scale.cli.trainer_config import TrainerConfig
from magna_scale.settings import auto as graph_defaults

FIT = f"fit {QUIET} --data.dataset graph --trainer.default_root_dir"


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.setattr(graph_defaults, "STEPS", 20)
    for name, rows in zip(("nodes", "edges"), learnable(rare=0.2), strict=True):
        write_rows(f"graph/{name}.csv", [{key: row[key] for key in row if key != "colour"} for row in rows])


def config(run_dir):
    return yaml.safe_load(Path(run_dir, "config.yaml").read_text())


def test_the_choices_are_printed_and_recorded_and_outlast_a_change_of_rules(tables, capsys, monkeypatch):
    run(f"{FIT} first")
    assert "Chosen for the balance of the labels: model.monitor=roc_auc" in capsys.readouterr().out
    assert config("first")["data"]["sampler"]["class_path"] == "magna_scale.FullGraphSampler"
    assert read_json("first/run.json")["best"]["roc_auc"] > 0.95

    stopped = f"{FIT} stopped {hook('Signal', name='SIGTERM', step=7)} --early_stopping.patience 10"
    monkeypatch.setattr(graph_defaults, "VALIDATION_KEYS", ())  # the hook is a callback
    run(stopped, status=143)
    monkeypatch.setattr(graph_defaults, "WHOLE_GRAPH_WORK", 0)
    run(stopped)
    run("fit --config first/config.yaml --trainer.default_root_dir repeated")
    assert_same_run("stopped", "first")
    assert_same_run("repeated", "first")


def test_flags_and_files_win_and_a_samplers_key_means_neighbor_sampling(tables):
    Path("own.yaml").write_text("model: {monitor: accuracy, network: {init_args: {dropout: 0.0}}}")
    run(f"{FIT} run --config own.yaml --data.sampler.batch_size 100 --model.network.hops=6 --data.keep_zeros false")
    data, model = config("run")["data"], config("run")["model"]
    assert data["sampler"]["class_path"] == "magna_scale.NeighborSampler"
    assert (data["sampler"]["init_args"]["batch_size"], data["keep_zeros"], model["monitor"]) == (
        100,
        False,
        "accuracy",
    )
    assert [model["network"]["init_args"][key] for key in ("dropout", "hops", "heads")] == [0, 6, 4]


def test_a_run_that_began_without_choices_continues_without_them(tables):
    run(f"{FIT} old --model.network MAGNA --trainer.max_epochs 1")
    assert not Path("old/chosen.json").exists()
    run(f"{FIT} old")
    assert len(metrics("old")) == 10
    assert config("old")["model"]["network"]["init_args"]["heads"] == 8


def test_choices_of_format_1_are_followed_and_damaged_or_later_ones_refused(tables, capsys):
    stored = REPOSITORY / "tests/stored/chosen1/chosen.json"
    flags = " ".join(f"--{key}={value}" for key, value in read_json(stored)["keys"].items())
    run(f"{FIT} run {flags} --trainer.max_epochs 1")
    shutil.copy(stored, "run")
    run(f"{FIT} run")
    assert len(metrics("run")) > 10
    for text, message in ("{", "is damaged"), ('{"format_version": 2, "keys": {}}', "later release"):
        Path("run/chosen.json").write_text(text)
        run(f"{FIT} run", status=2)
        assert message in capsys.readouterr().err


def test_every_shipped_recipe_is_finished():
    recipes = list(REPOSITORY.glob("configs/*/*.yaml"))
    assert len(recipes) > 20
    assert [recipe for recipe in recipes if not GivenKeys([], [recipe.read_text()]).make_a_recipe] == []


@pytest.mark.parametrize(
    ("args", "follows"),
    [
        ("--model.network.init_args.hops 2 --data.sampler.batch_size 9", True),
        ("--model.network.hidden_channels 12", True),  # which the constructor's 8 heads would not divide
        ("--config arxiv/neighbor", False),
        ("--data.sampler NeighborSampler", False),
        ("--model.network.class_path=magna_scale.MAGNA", False),
    ],
)
def test_naming_a_class_makes_a_recipe(args, follows):
    assert TrainerConfig("fit", args.split()).follows_the_graph == follows
