"""What ``auto`` adds to a command, and what a run that has begun keeps."""

import shutil
from pathlib import Path

import pytest
import yaml
from commands import QUIET, REPOSITORY, assert_same_run, checkpoint, hook, metrics, read_json, run
from table_files import learnable, write_rows

from magna_scale.settings import auto, candidates
from magna_scale.settings.layers import flattened
from magna_scale.training.experiment import training_parser
from magna_scale.training.plan import make_plan

FIT = f"fit {QUIET} --data.dataset graph --trainer.default_root_dir"


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.setattr(auto, "MOST_STEPS", 60)
    for name, rows in zip(("nodes", "edges"), learnable(rare=0.2), strict=True):
        write_rows(f"graph/{name}.csv", [{key: row[key] for key in row if key != "colour"} for row in rows])


def config(run_dir):
    return flattened(yaml.safe_load(Path(run_dir, "config.yaml").read_text()))


def test_naming_any_keys_default_changes_nothing(monkeypatch):
    """A key's default is the value that it gets when it is left out."""
    monkeypatch.setattr(candidates, "CANDIDATES", [candidates.DEFAULT])
    parser, graph = training_parser(), make_plan([]).graph

    def outcome(layer):
        return auto.entrants(graph, parser, [layer])[0].settings

    defaults = outcome({})
    assert len(defaults) > 140
    for key, value in [*defaults.items(), ("data.standardize", None), ("trainer.max_epochs", None)]:
        assert outcome({key: value}) == defaults, key
    assert make_plan([defaults]).settings == make_plan([{"model.network": "MAGNA"}]).settings == make_plan([]).settings


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("trainer.max_epochs", 99),
        ("data.feature_power", 0.5),
        ("model.network.heads", 8),
        ("early_stopping.patience", None),
        ("trainer.accumulate_grad_batches", 2),
        ("data.evaluation", "sampled"),
    ],
)
def test_a_key_replaces_that_key_and_nothing_else(key, value):
    assert make_plan([{key: value}]).settings == make_plan([]).settings | {key: value}


def test_the_choices_are_printed_and_recorded_and_outlast_a_change_of_rules(tables, capsys, monkeypatch):
    run(f"{FIT} first")
    assert "Chosen for the balance of the labels: model.monitor=roc_auc" in capsys.readouterr().out
    assert config("first")["data.sampler"] == "magna_scale.FullGraphSampler"
    assert read_json("first/run.json")["best"]["roc_auc"] > 0.95

    run(f"{FIT} stopped {hook('Signal', name='SIGTERM', step=7)}", status=143)
    monkeypatch.setattr(auto, "WHOLE_GRAPH_WORK", 0)
    run(f"{FIT} stopped")
    assert "data.sampler=FullGraphSampler" in capsys.readouterr().out.partition("Kept from the earlier run")[2]
    run("fit --config first/config.yaml --trainer.default_root_dir repeated")
    assert_same_run("stopped", "first")
    assert_same_run("repeated", "first")


def test_the_directory_alone_continues_a_run_and_the_same_command_appends_only_once(tables):
    flags = "--data.sampler.num_neighbors+=1 --trainer.gradient_clip_val 0.1 --trainer.max_epochs 2"
    run(f"{FIT} unbroken {flags}")
    run(f"{FIT} run {flags} {hook('Signal', name='SIGTERM', step=3)}", status=143)
    shutil.copytree("run", "twin")
    run(f"fit {QUIET} --trainer.default_root_dir run")
    run(f"{FIT} twin {flags}")
    assert_same_run("run", "unbroken")
    assert_same_run("twin", "unbroken")


def test_a_run_with_stored_choices_of_format_1_keeps_them(tables):
    stored = REPOSITORY / "tests/stored/chosen1/chosen.json"
    keys = flattened(read_json(stored)["keys"])
    flags = " ".join(f"--{key}={value}" for key, value in keys.items())
    run(f"{FIT} run --auto false {flags} {hook('Signal', name='SIGTERM', step=2)}", status=143)
    shutil.copy(stored, "run")
    run(f"{FIT} run")
    assert len(metrics("run")) > 10
    assert config("run").items() >= keys.items()


def test_a_width_that_only_the_chosen_heads_divide_is_accepted():
    assert make_plan([{"model.network.hidden_channels": 9}]).settings["model.network.heads"] == 1


def test_a_longer_run_keeps_its_other_settings(small_graph, capsys):
    first = f"{small_graph} --trainer.gradient_clip_val 0.05 --trainer.limit_train_batches 2 --trainer.max_epochs 1"
    run(f"fit {QUIET} {first} --trainer.default_root_dir run")
    run("fit --trainer.default_root_dir run --trainer.max_epochs 2")
    trainer = checkpoint("run")["magna_scale"]["config"]["trainer"]
    assert (trainer["gradient_clip_val"], checkpoint("run")["global_step"]) == (0.05, 4)
    run("fit --trainer.default_root_dir run --trainer.max_steps 7")
    assert checkpoint("run")["global_step"] == 7
    capsys.readouterr()
    with pytest.raises(SystemExit):
        run("fit --trainer.default_root_dir run --print_config")
    assert "gradient_clip_val: 0.05" in capsys.readouterr().out
    run("fit --trainer.default_root_dir twin --config run/config.yaml")
    assert checkpoint("twin")["global_step"] == 7


@pytest.mark.parametrize(
    ("sampler", "epochs"),
    [
        ({"data.sampler.batch_size": 3000}, 200),
        ({"data.sampler": "ClusterSampler", "data.sampler.num_parts": 4, "data.sampler.batch_size": 2}, 100),
    ],
)
def test_the_chosen_length_follows_the_sampler_in_effect(sampler, epochs):
    assert make_plan([sampler]).settings["trainer.max_epochs"] == epochs
