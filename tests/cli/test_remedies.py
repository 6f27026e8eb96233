"""Changed, copied and damaged files: the command says what is wrong, and its advice works."""

import os
import shutil
import signal
from pathlib import Path

import duckdb
import numpy as np
import pytest
import torch
from commands import QUIET, checkpoint, hook, metrics, predictions, read_json, run
from forks import fork_call
from lightning_utilities.core.imports import RequirementCache
from table_files import learnable, read, write, write_rows

from magna_scale import GraphDataModule, InputError
from magna_scale.cli import main
from magna_scale.inference import prediction_files
from magna_scale.readers.tables import source

FIT = (
    f"fit {QUIET} --auto false --data.dataset graph --data.tables.category_columns [colour] "
    "--data.sampler FullGraphSampler "
    "--model.network.hidden_channels 8 --model.network.heads 1 --trainer.max_epochs 2 --trainer.default_root_dir run"
)
BEST = f"{QUIET} --ckpt_path run/checkpoints/best.ckpt"


def save(folder="graph", change=lambda text: text):
    for name, rows in zip(["nodes", "edges"], learnable(60), strict=True):
        write_rows(path := Path(folder, f"{name}.csv"), rows)
        path.write_text(change(path.read_text()))


@pytest.fixture
def trained():
    save()
    run(FIT)


def test_a_run_is_not_extended_on_renamed_classes_or_categories(trained, capsys):
    for old, new, what in [("spam", "spamx", "classes"), ("red", "ruby", "categories")]:
        save(change=lambda text, old=old, new=new: text.replace(old, new))
        run(f"{FIT} --trainer.max_epochs 4", status=2)
        assert f"the {what} have lost {old} and gained {new}" in capsys.readouterr().err
    assert checkpoint("run")["global_step"] == 2


def fit_as_the_first_reader(monkeypatch, folder=".", finished=True):
    """That reader rounded this feature to one value."""
    save(f"{folder}/graph")
    monkeypatch.chdir(folder)
    np.save("graph/features.npy", 1.7e9 + np.arange(60)[:, None])
    with monkeypatch.context() as earlier:
        earlier.setattr("magna_scale.columns.column.offsets_of", lambda values: np.zeros(values.shape[1]))
        earlier.setattr(source, "READER_VERSION", 1)
        run(FIT) if finished else run(f"{FIT} {hook('Signal', name='SIGTERM', step=1)}", status=143)
    return checkpoint("run")["magna_scale"]["fingerprint"]


@pytest.mark.parametrize("finished", [True, False])
def test_a_run_and_its_copy_keep_the_store_that_an_earlier_reader_made(finished, monkeypatch, tmp_path, capsys):
    own = fit_as_the_first_reader(monkeypatch, "a", finished)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert read(category_columns=["colour"]).fingerprint != own
    run(f"{FIT} --trainer.max_epochs 3")
    run(f"test {BEST}")
    assert read_json("run/run.json")["fingerprint"] == read_json("run/test.json")["fingerprint"] == own
    monkeypatch.chdir(tmp_path / "b")
    run(f"{FIT} --trainer.max_epochs 3")
    assert read_json("run/run.json")["fingerprint"] == own
    save(change=lambda text: text.replace("spam", "spamx"))
    run(f"{FIT} --trainer.max_epochs 4", status=2)
    assert "the classes have lost spam" in capsys.readouterr().err


def test_a_checkpoint_that_saw_a_rounded_feature_goes_on_seeing_it_so(monkeypatch):
    fit_as_the_first_reader(monkeypatch)
    shutil.copytree("graph", "later")
    run(f"predict {BEST} --out own.parquet")
    run(f"predict {BEST} --out later.parquet --data.dataset later")
    assert predictions("later.parquet") == predictions("own.parquet")


def test_results_on_another_graph_leave_the_runs_own(trained):
    save("other", lambda text: text.replace("red", "blue"))
    for command, file in [("test", Path("run/test.json")), ("predict", Path("run/predictions.parquet"))]:
        run(f"{command} {BEST}")
        own = file.read_bytes()
        run(f"{command} {BEST} --data.dataset other")
        assert file.read_bytes() == own
        assert len(list(Path("run").glob(f"{file.stem}-other-*{file.suffix}"))) == 1


def test_predictions_are_written_in_row_groups_of_a_bounded_size(trained, monkeypatch):
    run(f"predict {BEST} --out whole.parquet")
    monkeypatch.setattr(prediction_files, "ROW_GROUP_CELLS", 100)
    run(f"predict {BEST} --out groups.parquet")
    assert predictions("groups.parquet") == predictions("whole.parquet")
    assert duckdb.sql("SELECT max(row_group_num_rows) FROM parquet_metadata('groups.parquet')").fetchall()[0][0] < 25


@pytest.mark.parametrize("name", ["features", "id_text", "feature_mean"])
def test_a_store_with_changed_bytes_is_refused(name, monkeypatch, capsys):
    monkeypatch.setattr("magna_scale.settings.open_graph.ALWAYS_VERIFIED", 0)
    path = read(write()).path
    run(f"prepare --data.dataset {path}")
    np.load(path / f"{name}.npy", "r+")[1] += 1
    run(f"prepare --data.dataset {path}", status=2)
    assert "is damaged" in capsys.readouterr().err
    monkeypatch.setattr("magna_scale.settings.open_graph.ALWAYS_VERIFIED", 10**6)
    with pytest.raises(InputError, match="is damaged"):
        read()


def test_a_staged_copy_that_differs_is_removed(monkeypatch):
    def copy_badly(original, copy):
        content = Path(original).read_bytes()
        Path(copy).write_bytes(content[:-4] + bytes(4) if Path(copy).name == "features.npy" else content)

    monkeypatch.setattr(shutil, "copyfile", copy_badly)
    with pytest.raises(InputError, match="came out damaged"):
        GraphDataModule(write(), stage_dir="local").graph  # noqa: B018
    assert not list(Path("local").rglob("*.npy"))


def convert_until_killed():
    np.lib.format.write_array_header_1_0 = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    main(["prepare", "--data.dataset", "graph"])


def test_what_a_killed_conversion_leaves_is_removed_by_the_next():
    write()
    fork_call(convert_until_killed, -signal.SIGKILL)
    assert list(Path("stores").glob(".*.tmp"))
    store = read(write("another"))
    assert [path.name for path in Path("stores").iterdir()] == [store.path.name]


def test_the_advice_for_a_truncated_last_checkpoint_works(trained, capsys):
    longer, last = f"{FIT} --trainer.max_epochs 3", Path("run/checkpoints/last.ckpt")
    os.truncate(last, 1000)
    shutil.copytree("run", "twin")
    run(longer, status=2)
    assert "Delete it, and the same command continues from" in capsys.readouterr().err
    last.unlink()
    run(longer)
    run(f"{longer} --trainer.default_root_dir twin --ckpt_path twin/checkpoints/best.ckpt")
    assert [row["step"] for row in metrics("run")] == ["0", "1", "2"]
    torch.testing.assert_close(checkpoint("run")["state_dict"], checkpoint("twin")["state_dict"], rtol=0, atol=0)


def test_an_absurd_cell_is_blamed_instead_of_the_learning_rate(capsys):
    nodes, edges = learnable(60)
    for number, node in enumerate(nodes):
        node["split"] = ["train", "valid"][number % 2]
    nodes[1]["rate"] = 1e30
    write_rows("graph/nodes.csv", nodes)
    write_rows("graph/edges.csv", edges)
    run(f"{FIT} --data.standardize false", status=2)
    assert "column 'rate' of graph holds 1e+30 for node 'n1'" in capsys.readouterr().err


def test_smoothing_keys_that_have_no_effect_are_refused(capsys):
    Path("smooth.yaml").write_text("correct_and_smooth: {smoothing_alpha: 0.3}")
    run(f"prepare --data.dataset {write()} --config smooth.yaml", status=2)
    assert "correct_and_smooth.smoothing_alpha has no effect" in capsys.readouterr().err
    Path("smooth.yaml").write_text("correct_and_smooth: {enabled: false, smoothing_alpha: 0.3}")
    run("prepare --data.dataset graph --config smooth.yaml")
    run("leaderboard --rank --out . --correct_and_smooth.enabled true", status=2)
    assert "--rank reports the scores that the runs recorded" in capsys.readouterr().err


def test_lightnings_word_last_is_explained(capsys):
    run(f"{FIT} --ckpt_path last", status=2)
    assert "Leave it out" in capsys.readouterr().err


def test_a_logger_whose_package_is_missing_is_one_line(monkeypatch, capsys):
    for name in ("_TENSORBOARD_AVAILABLE", "_TENSORBOARDX_AVAILABLE"):
        monkeypatch.setattr(f"lightning_fabric.loggers.tensorboard.{name}", RequirementCache("tensorboard>=99"))
    run(f"fit {QUIET} --trainer.logger TensorBoardLogger --trainer.logger.save_dir logs", status=2)
    (line,) = capsys.readouterr().err.splitlines()
    assert "pip install tensorboard" in line


def test_a_logger_gets_the_settings_before_it_first_saves():
    save()
    run(f"{FIT} --trainer.logger hooks.FirstSave --trainer.logger.save_dir logs")
    assert read_json("first_save.json")["model.network.hidden_channels"] == 8
