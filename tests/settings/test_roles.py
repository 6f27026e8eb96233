"""Each key has a role, by which it is stored and compared."""

from pathlib import Path

import pytest
import torch
import yaml
from commands import QUIET, SMALL, checkpoint, metrics, read_json, run

from magna_scale import migrate
from magna_scale.settings.keys import Role
from magna_scale.settings.layers import flattened
from magna_scale.settings.resolve import resolve
from magna_scale.settings.roles import ROLES, differences, role_of
from magna_scale.tasks.multiclass import Multiclass
from magna_scale.tasks.scores import METRICS
from magna_scale.tasks.task import Metric
from magna_scale.training.experiment import training_parser

FIT = f"fit {SMALL} --trainer.max_epochs 1 --trainer.default_root_dir run"


def test_each_listed_role_belongs_to_a_key_and_a_new_key_is_fixed():
    assert ROLES.keys() - resolve(training_parser(), []).keys() == {"trainer", "correct_and_smooth"}
    assert role_of("data.a_new_key") is role_of("optimizer.momentum") is Role.FIXED


@pytest.mark.parametrize("old", [None, 0.3], ids=["its_default", "the_tables"])
def test_an_option_that_a_checkpoint_lacks_cannot_change_unnoticed(monkeypatch, capsys, old):
    """As if ``negative_slope``, with a default of 0.2, had been added since."""
    if old is not None:
        monkeypatch.setitem(migrate.ADDED_ARGUMENTS["model.network"], "negative_slope", old)
    run(FIT)
    saved, before = checkpoint("run"), old or 0.2
    del saved["magna_scale"]["config"]["model"]["network"]["init_args"]["negative_slope"]
    torch.save(saved, "run/checkpoints/last.ckpt")
    run(f"{FIT} --trainer.max_epochs 2 --model.network.negative_slope 0.5", status=2)
    assert f"model.network.negative_slope was {before} and is now 0.5" in capsys.readouterr().err
    run(f"{FIT} --trainer.max_epochs 2 --model.network.negative_slope {before}")


def test_the_arguments_of_other_peoples_classes_are_compared_too():
    def optimizer(**parts):
        return flattened({"optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 1}, **parts}})

    assert differences(optimizer(), optimizer(init_args={"lr": 1, "momentum": 0})) == []
    assert differences(optimizer(), optimizer(init_args={"lr": 1, "momentum": 0.9})) == [
        "optimizer.momentum was 0 and is now 0.9"
    ]
    assert differences(optimizer(dict_kwargs={"a": 1}), optimizer()) == [
        'optimizer.dict_kwargs was {"a": 1} and is now null'
    ]


def test_a_cluster_run_from_before_num_neighbors_drew_none():
    def config(**arguments):
        return {"data": {"sampler": {"class_path": "magna_scale.ClusterSampler", "init_args": arguments}}}

    assert migrate.config(config()) == migrate.config(config(num_neighbors=None))
    assert differences(flattened(config()), flattened(config(num_neighbors=[5]))) == [
        "data.sampler.num_neighbors was null and is now [5]"
    ]


def test_what_belongs_to_the_machine_stays_out_of_checkpoints():
    run(f"{FIT} --data.num_workers 2 --model.network.backend reference")
    stored = flattened(checkpoint("run")["magna_scale"]["config"]).keys()
    given = flattened(yaml.safe_load(Path("run/config.yaml").read_text()))
    assert stored >= {key for key in given if role_of(key) is not Role.MACHINE}
    assert [key for key in stored if role_of(key) is Role.MACHINE] == []


def test_a_metric_that_is_better_when_lower_needs_only_its_entry(monkeypatch):
    mistakes = Metric("mistakes", lambda tally: float((tally["predicted"] != tally["labels"]).sum()), False)
    for metrics_by_name in (Multiclass.metrics, METRICS):
        monkeypatch.setitem(metrics_by_name, "mistakes", mistakes)
    for name, rate in [("slow", 0.001), ("quick", 0.05)]:
        flags = f"--optimizer.lr {rate} --model.monitor mistakes --early_stopping.patience 9"
        run(f"fit {SMALL} {flags} --trainer.default_root_dir out/{name}")
    curve = [float(row["val_mistakes"]) for row in metrics("out/quick")]
    assert read_json("out/quick/run.json")["best"]["mistakes"] == min(curve) < max(curve)
    assert checkpoint("out/quick")["callbacks"]["early_stopping"]["best_score"] == min(curve)
    run(f"leaderboard --rank --out out {QUIET}")
    assert [config["runs"] for config in read_json("out/ranking.json")["configs"]] == [["quick"], ["slow"]]
