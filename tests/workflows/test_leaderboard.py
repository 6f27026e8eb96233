import json
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from commands import (
    QUIET,
    SMALL,
    assert_same_run,
    checkpoint,
    hook,
    predictions,
    read_json,
    run,
)
from forks import fork, fork_call
from ogb_files import write_ogb
from slurm_cluster import wait_for

from magna_scale.cli import main
from magna_scale.formats.config_files import as_yaml
from magna_scale.workflows.leaderboard import command as leaderboard

TINY = f"{SMALL} --data.dataset ogbn-arxiv --trainer.max_epochs 2 --data.sampler.batch_size 20"
BOARD = f"leaderboard {TINY} --out out"
COLLECT = "leaderboard --collect --out out"


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """Lists each seed's commands."""
    made = []
    call = leaderboard._call

    def listed(command, settings, ckpt_path):
        made.append((settings["seed_everything"], command))
        call(command, settings, ckpt_path)

    monkeypatch.setattr(leaderboard, "_call", listed)
    write_ogb(tmp_path / "data")
    return made


def edit(path, **changes):
    Path(path).write_text(json.dumps({**read_json(path), **changes}))


def test_ten_seeds_make_a_complete_report_that_its_command_reproduces(calls, tmp_path, monkeypatch):
    run(f"{BOARD} --trainer.max_epochs 1 --correct_and_smooth.enabled")
    report, (_, tables) = read_json("out/report.json"), write_ogb(tmp_path / "copy")
    assert [seed["seed"] for seed in report["seeds"]] == list(range(10))
    for split in ("validation", "test"):
        scores = torch.tensor([seed[split] for seed in report["seeds"]], dtype=torch.float64)
        assert report[split] == pytest.approx({"mean": scores.mean().item(), "std": scores.std().item()})
        assert report[split]["std"] > 0
    run(f"predict --ckpt_path out/seed-7/checkpoints/best.ckpt {QUIET}")
    right = np.array([row[1] for row in predictions("out/seed-7/predictions.parquet")]) == tables["node-label"]
    assert [report["seeds"][7][s] for s in ("validation", "test")] == [
        right[tables[s]].mean() for s in ("valid", "test")
    ]
    saved = checkpoint("out/seed-7", "best")
    assert report["parameters"] == sum(weight.numel() for weight in saved["state_dict"].values())
    assert report["fingerprint"] == saved["magna_scale"]["fingerprint"]
    assert (report["complete"], report["ogb_version"], report["external_data"]) == (True, "1.3.6", None)
    text = Path("out/report.md").read_text()
    assert f"| Test accuracy | {report['test']['mean']:.4f} ± {report['test']['std']:.4f} |" in text
    assert "**" not in text
    assert str(tmp_path) not in text

    monkeypatch.chdir("out")
    run(f"{report['command'].removeprefix('magna-scale ')} --seeds 2 --data.root ../copy {QUIET}")
    assert read_json("reproduced/report.json")["seeds"] == report["seeds"][:2]


def test_papers100m_takes_three_seeds(calls, tmp_path):
    write_ogb(tmp_path / "papers", "ogbn-papers100M")
    run(f"{BOARD} --data.dataset ogbn-papers100M --data.root papers --trainer.max_epochs 1")
    assert (read_json("out/report.json")["complete"], len(read_json("out/report.json")["seeds"])) == (True, 3)
    run(f"{COLLECT} --seeds 2")
    assert "Incomplete: a submission needs seeds 0 to 2, and this has 2." in Path("out/report.md").read_text()


def test_only_what_is_missing_is_run(calls):
    run(f"fit {TINY} --seed_everything 1 --trainer.default_root_dir unbroken")
    run(f"{BOARD} --seeds 1")
    stop = hook("Signal", name="SIGTERM", step=4)
    run(f"fit {TINY} --seed_everything 1 {stop} --trainer.default_root_dir out/seed-1", status=143)
    run(f"test --ckpt_path out/seed-0/checkpoints/best.ckpt {QUIET} --data.evaluation sampled")
    calls.clear()
    run(f"{BOARD} --seeds 2 --data.chunk_size 50")
    assert calls == [(0, "test"), (1, "fit"), (1, "validate"), (1, "test")]
    assert_same_run("out/seed-1", "unbroken")

    calls.clear()
    run(f"{BOARD} --seeds 1 --correct_and_smooth.enabled")
    assert calls == [(0, "validate"), (0, "test")]
    assert read_json("out/report.json")["method"] == "MAGNA + Correct & Smooth"


@pytest.mark.parametrize("change", ["--optimizer.lr 0.5", "--trainer.gradient_clip_val 1", "--data.root other"])
def test_another_experiment_is_refused_before_any_training(calls, capsys, tmp_path, change):
    write_ogb(tmp_path / "other", seed=1)
    run(f"fit {TINY} --seed_everything 1 --trainer.default_root_dir out/seed-1")
    run(f"{BOARD} {change}", status=2)
    assert ("fingerprint" if "root" in change else change.split()[0][2:]) in capsys.readouterr().err
    assert calls == []


def test_collecting_refuses_each_run_that_does_not_belong(calls, capsys, tmp_path):
    write_ogb(tmp_path / "other", seed=1)
    run(f"{BOARD} --seeds 2")
    Path("out/report.json").unlink()
    shutil.move("out/seed-1", "whole")

    def retrain(flags):
        shutil.rmtree("out/seed-1")
        run(f"fit {TINY} --seed_everything 1 {flags} --trainer.default_root_dir out/seed-1")

    test = f"test --ckpt_path out/seed-1/checkpoints/best.ckpt {QUIET}"
    faults = {
        "has not finished": lambda: edit("out/seed-1/run.json", finished=False),
        "validate.json is missing. Run: magna-scale validate": Path("out/seed-1/validate.json").unlink,
        "missing or damaged": lambda: Path("out/seed-1/test.json").write_text("{"),
        "holds a sampled score": lambda: run(f"{test} --data.evaluation sampled"),
        "model.network.hops was 2 and is now 1": lambda: run(f"{test} --model.network.hops 1"),
        "from other data": lambda: edit("out/seed-1/test.json", fingerprint="other"),
        "differ in their correct_and_smooth": lambda: run(f"{test} --correct_and_smooth.enabled"),
        "is not of best.ckpt": lambda: edit("out/seed-1/test.json", step=1),
        "trainer.max_epochs is 1 against 2": lambda: retrain("--trainer.max_epochs 1"),
        "the data's fingerprint": lambda: retrain("--data.root other"),
        "validated on sampled batches": lambda: retrain("--data.evaluation sampled"),
        "trained with seed 0": lambda: shutil.copytree("out/seed-0", "out/seed-1", dirs_exist_ok=True),
    }
    for message, cause in faults.items():
        shutil.copytree("whole", "out/seed-1")
        cause()
        run(COLLECT, status=2)
        assert message in capsys.readouterr().err
        assert not Path("out/report.json").exists()
        shutil.rmtree("out/seed-1")


def test_collecting_needs_no_data_and_marks_what_is_no_submission(calls):
    Path("data/ogbn_arxiv/STAND-IN.txt").touch()
    run(f"{BOARD} --seeds 3")
    for folder in ("data", "stores", "out/seed-1"):
        shutil.rmtree(folder)
    edit("out/seed-2/run.json", ranks=4)
    run(f"{COLLECT} --external_data 'a | b\n<img src=x> _c_ d_e'")
    report, text = read_json("out/report.json"), Path("out/report.md").read_text()
    assert (report["complete"], report["stand_in"], len(report["seeds"])) == (False, True, 2)
    assert all(
        caveat in text for caveat in ("**Incomplete", "**Stand-in", "**The seeds differ in their number of ranks")
    )
    assert r"| External data | Yes: a \| b \<img src=x\> \_c\_ d_e |" in text


def test_a_later_report_keeps_the_declaration_of_external_data(calls, capsys):
    run(f"""{BOARD} --seeds 2 --external_data "an author's texts" """)
    for command in (COLLECT, f"{BOARD} --seeds 1"):
        run(command)
        report = read_json("out/report.json")
        assert report["external_data"] == "an author's texts"
        assert shlex.split(report["command"])[-1] == "--external_data=an author's texts"
    assert "Left out, as --seeds is 1: seed-1" in capsys.readouterr().out
    run(f"{COLLECT} --external_data ''")
    assert read_json("out/report.json")["external_data"] is None
    Path("out/report.json").write_text("{")
    run(COLLECT, status=2)
    assert "report.json is damaged" in capsys.readouterr().err


def test_configs_are_ranked_on_validation_alone(calls, capsys, tmp_path):
    runs = {
        "still": "--optimizer.lr 0",
        "fast/seed-0": "--optimizer.lr 0.1",
        "fast/seed-1": "--optimizer.lr 0.1 --seed_everything 1",
    }
    for name, flags in runs.items():
        run(f"fit {TINY} {flags} --trainer.default_root_dir out/{name}")
    run(f"fit {TINY} {hook('Signal', name='SIGTERM', step=1)} --trainer.default_root_dir out/stopped", status=143)
    Path("out/still/test.json").write_text("never read")
    run("leaderboard --rank --out out")
    ranking = read_json("out/ranking.json")
    assert [(config["settings"], config["runs"]) for config in ranking["configs"]] == [
        ({"optimizer.lr": 0.1}, ["fast/seed-0", "fast/seed-1"]),
        ({"optimizer.lr": 0.0}, ["still"]),
    ]
    best = [read_json(f"out/fast/seed-{seed}/run.json")["best"]["accuracy"] for seed in (0, 1)]
    assert ranking["configs"][0]["validation"]["mean"] == pytest.approx(np.mean(best))
    assert ["stopped has not finished" in reason for reason in ranking["left_out"]] == [True]

    write_ogb(tmp_path / "other", seed=1)
    run(f"fit {TINY} --data.root other --trainer.default_root_dir out/other")
    run("leaderboard --rank --out out", status=2)
    assert "trained on different data: fingerprint" in capsys.readouterr().err


@pytest.mark.system
def test_a_signal_reaches_the_seed_and_the_same_command_finishes_on_two_ranks(monkeypatch, capfd):
    command = f"leaderboard {SMALL} '--out=my runs' --seeds=1 {hook('Hold', step=2, file='held')}"
    with ThreadPoolExecutor(1) as pool:
        stopped = pool.submit(fork_call, partial(main, shlex.split(f"{command} --trainer.devices=2")), 143)
        wait_for(lambda: stopped.done() or (Path("held").exists() and Path("held").read_text()))
        held = psutil.Process(int(Path("held").read_text()))
        next(each for each in held.parents() if "magna_scale" not in each.cmdline()).terminate()
        stopped.result()
    assert checkpoint("my runs/seed-0")["global_step"] == 2

    def forked(name, settings):  # to save time
        Path("seed.yaml").write_text(as_yaml(settings))
        fork(f"{name} --config seed.yaml", ranks=2)

    monkeypatch.setattr(leaderboard, "_call_with_ranks", forked)
    run(f"{command} --trainer.devices=2")
    assert "warn" not in "".join(capfd.readouterr()).lower()
    report = read_json("my runs/report.json")
    assert (report["ranks"], report["ogb_version"], report["test"]["std"]) == (2, None, None)
