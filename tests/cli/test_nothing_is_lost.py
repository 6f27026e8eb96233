"""Outputs spare the inputs, damage is noticed, and a project can be copied or moved."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml
from commands import QUIET, SMALL, checkpoint, read_json, run
from forks import fork_call
from pytorch_lightning import Trainer
from table_files import learnable, write_rows

import magna_scale
from magna_scale import GraphDataModule, InputError, NodeClassifier, Tables
from magna_scale.cli import main

FIT = (
    f"fit {QUIET} --data.dataset graph --data.tables.nodes people --data.tables.ignore_columns [colour] "
    "--model.network.hidden_channels 16 --model.network.heads 1 --model.network.num_layers 1 --trainer.max_epochs 1 "
    "--trainer.default_root_dir runs/graph"
)
BEST_FILE = Path("runs/graph/checkpoints/best.ckpt")
BEST = f"--ckpt_path {BEST_FILE}"


@pytest.fixture(autouse=True)
def project(monkeypatch):
    """A trained run in the folder ``first``. The dataset's folder holds only links, to a file and to a folder."""
    nodes, edges = learnable(60)
    write_rows("first/export/people/part-0.csv", nodes)
    write_rows("first/export/edges.csv", edges)
    monkeypatch.chdir("first")
    Path("graph").mkdir()
    for name in ("people", "edges.csv"):
        Path("graph", name).symlink_to(f"../export/{name}")
    run(FIT)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_no_output_replaces_an_input_or_a_runs_own_file_under_any_name(capsys):
    os.link("export/edges.csv", "hard.csv")
    Path("soft.csv").symlink_to("runs/graph/metrics.csv")
    Path("elsewhere").symlink_to("runs/graph")
    Path("notes.csv.json").write_text('{"data": {"chunk_size": 10}}')
    shutil.copytree("runs/graph", "runs/other")
    (store,) = Path("stores").iterdir()
    before = contents()
    tables = ["export/edges.csv", "graph/edges.csv", "hard.csv", "export/people/part-0.csv", "export/people/more.csv"]
    commands = [f"predict --out {out}" for out in [*tables, "soft.csv", "elsewhere/metrics.csv"]]
    records = ["runs/graph/run.json", "runs/other/run.json", "runs/graph/validate.json", f"{store}/manifest.json"]
    commands += [f"test --out {out}" for out in records]
    commands += ["predict --config notes.csv.json --out notes.csv", "test --config notes.csv.json --out notes.csv.json"]
    shutil.copytree("graph", "later")
    add_a_node("later")
    commands += ["test --data.dataset later --out runs/graph", "predict --out later/edges.csv"]
    for command in commands:
        run(f"{command} {BEST} {QUIET}", status=2)
        assert "name another" in capsys.readouterr().err
    run(f"{FIT} --trainer.default_root_dir export/people", status=2)
    assert contents().items() >= before.items()
    for _ in range(2):
        run(f"predict {BEST} --out export/scores.csv")


@pytest.mark.parametrize(
    ("command", "name"),
    [(f"tune {SMALL}", "best.yaml"), (f"leaderboard {SMALL}", "report.md"), ("leaderboard --rank", "ranking.md")],
)
def test_a_search_or_a_report_replaces_no_file_of_the_users(command, name, capsys):
    Path(name).write_text("mine")
    run(f"{command} --out .", status=2)
    assert f"{name} would be replaced" in capsys.readouterr().err
    assert Path(name).read_text() == "mine"


def zero_some_weights(path):
    content = bytearray(path.read_bytes())
    weights = torch.load(path, weights_only=True)["state_dict"]["network.blocks.0.lin_out.weight"]
    start = content.index(weights.numpy().tobytes())
    content[start : start + 512] = bytes(512)
    path.write_bytes(content)


def test_damaged_weights_are_refused_by_every_way_of_loading_them():
    model = NodeClassifier.load_from_checkpoint(BEST_FILE, map_location="cpu")
    zero_some_weights(BEST_FILE)
    data = GraphDataModule("graph", tables=Tables(nodes="people", ignore_columns=["colour"]))
    for load in (
        lambda: magna_scale.load("runs/graph"),
        lambda: NodeClassifier.load_from_checkpoint(BEST_FILE),
        lambda: NodeClassifier.load_from_checkpoint(BEST_FILE, network=model.network),
        lambda: Trainer(accelerator="cpu", logger=False).test(model, data, ckpt_path=BEST_FILE, weights_only=True),
    ):
        with pytest.raises(InputError, match="truncated or damaged"):
            load()


@pytest.mark.parametrize("damage", [zero_some_weights, lambda path: os.truncate(path, 1000)])
def test_a_finished_run_with_a_damaged_best_checkpoint_fails_and_its_advice_works(damage, capsys):
    damage(BEST_FILE)
    run(FIT, status=2)
    assert "best.ckpt is truncated or damaged. Restore it; or delete it" in capsys.readouterr().err
    BEST_FILE.unlink()
    run(FIT)
    run(f"test {BEST}")
    assert read_json("runs/graph/test.json")["step"] == checkpoint("runs/graph")["global_step"]


def predict_until_killed():
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    main(["predict", *BEST.split(), "--out", "results/monday.csv"])


def test_what_a_killed_predict_leaves_is_removed_by_the_next_and_a_live_ones_is_not():
    fork_call(predict_until_killed, -signal.SIGKILL)
    (left,) = Path("results").iterdir()
    live = left.with_name(f"{left.name.rpartition('-')[0]}-{os.getpid()}.tmp")
    live.touch()
    run(f"predict {BEST} --out results/tuesday.parquet")
    assert {*Path("results").iterdir()} == {live, Path("results/tuesday.parquet")}


def add_a_node(folder="export"):
    with Path(folder, "people/part-0.csv").open("a") as file:
        file.write("new,,1,1,red\n")


@pytest.mark.parametrize("relocate", [lambda *ends: shutil.copytree(*ends, symlinks=True), shutil.move])
def test_a_copied_or_moved_project_reads_its_own_tables(relocate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    relocate("first", "deeper/second")
    monkeypatch.chdir("deeper/second")
    add_a_node()
    run(f"predict {BEST} --out scores.csv")
    assert "\nnew," in Path("scores.csv").read_text()
    run("fit --config runs/graph/config.yaml --trainer.default_root_dir again")
    data = yaml.safe_load(Path("again/config.yaml").read_text())["data"]
    assert (Path(data["dataset"]), Path(data["store_dir"])) == (Path.cwd() / "graph", Path.cwd() / "stores")
    monkeypatch.chdir(tmp_path)
    assert magna_scale.load("deeper/second/runs/graph").predict().ids[-1] == "new"


def test_a_copied_search_goes_on_and_its_best_config_trains_on_the_copy(monkeypatch):
    tune = FIT.replace("fit", "tune").replace("trainer.default_root_dir runs/graph", "out search --minutes 0.001")
    run(tune)
    shutil.copytree(".", "../second", symlinks=True)
    monkeypatch.chdir("../second")
    run(tune)
    shutil.copy("../first/search/best.yaml", "search")
    add_a_node()
    run("fit --config search/best.yaml --trainer.default_root_dir best")
    assert magna_scale.load("best").predict().ids[-1] == "new"


def test_a_run_that_moves_alone_keeps_its_tables():
    shutil.copytree("runs/graph", "runs/old/graph")  # two levels up, graph is now a run
    assert len(magna_scale.load("runs/old/graph").predict().ids) == 60


def test_a_checkpoint_outside_its_run_follows_a_copy_too_or_asks_if_it_cannot_tell(tmp_path, monkeypatch, capsys):
    shutil.copy(BEST_FILE, "model.ckpt")
    shutil.copytree(".", "../second", symlinks=True)
    monkeypatch.chdir("../second")
    add_a_node()
    assert magna_scale.load("model.ckpt").predict().ids[-1] == "new"
    Path("../first/model.ckpt").unlink()
    run("predict --ckpt_path model.ckpt", status=2)
    assert f"{tmp_path}/second/graph may be a copy" in capsys.readouterr().err
    run("predict --ckpt_path model.ckpt --data.dataset graph")
    with pytest.raises(InputError, match="may be a copy"):
        magna_scale.load("model.ckpt").predict()
    shutil.rmtree("../first")
    assert magna_scale.load("model.ckpt").predict().ids[-1] == "new"
