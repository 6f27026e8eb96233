"""Interrupting and continuing a run of one rank."""

import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import SMALL, assert_same_run, checkpoint, child_environment, hook, metrics, read_json, run
from forks import fork
from ogb_files import write_ogb
from slurm_cluster import wait_for

FIT = None  # set by the fixture below
TERMINATED = 128 + signal.SIGTERM


@pytest.fixture(autouse=True)
def on_the_small_graph(small_graph, monkeypatch):
    monkeypatch.setitem(globals(), "FIT", f"fit {SMALL} {small_graph} --trainer.default_root_dir run")


def interrupt(command, step, during="backward"):
    run(f"{command} {hook('Signal', name='SIGTERM', step=step, during=during)}", TERMINATED)
    assert checkpoint("run")["global_step"] == step
    assert read_json("run/run.json")["finished"] is False


def test_an_interrupted_run_ends_as_the_unbroken_one(two_threads):
    run(f"{FIT} --trainer.default_root_dir unbroken")
    for step, during in [(1, "backward"), (6, "backward"), (8, "backward"), (12, "validation"), (18, "validation")]:
        interrupt(FIT, step, during)
    run(FIT)
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize(
    "flags",
    [
        "--data.sampler ClusterSampler --data.sampler.batch_size 20 --data.evaluation sampled "
        "--data.sampler.num_neighbors [2]",
        "--data.sampler FullGraphSampler --trainer.max_epochs 6",
        "--trainer.accumulate_grad_batches 4",
        "--trainer.val_check_interval 2 --trainer.max_epochs 2",
        "--trainer.val_check_interval 4 --trainer.check_val_every_n_epoch null --trainer.max_epochs 2",
        "--trainer.check_val_every_n_epoch 2 --trainer.limit_train_batches 2 --trainer.max_epochs 4",
        "--trainer.max_steps 9 --lr_scheduler OneCycleLR --lr_scheduler.max_lr 0.1",
        "--trainer.limit_train_batches 2 --lr_scheduler StepLR --lr_scheduler.step_size 1",
        "--trainer.limit_train_batches 2 --trainer.max_epochs 9 --early_stopping.patience 3 "
        "--early_stopping.min_delta 0.9 --lr_scheduler ReduceLROnPlateau --lr_scheduler.monitor val_loss "
        "--lr_scheduler.patience 0 --lr_scheduler.threshold 0.9",
    ],
)
def test_a_run_interrupted_at_each_kind_of_step_ends_as_the_unbroken_one(flags):
    run(f"{FIT} {flags} --trainer.default_root_dir unbroken")
    steps, epochs = checkpoint("unbroken")["global_step"], read_json("unbroken/run.json")["epochs"]
    epoch = -(-steps // epochs)
    for step in sorted({min(step, steps - 1) for step in (1, epoch, epoch + 2, steps - 1)}):
        interrupt(f"{FIT} {flags}", step)
    run(f"{FIT} {flags}")
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize(("minutes", "saved_step"), [(10, 6), (0, 8)])
def test_kill_9_loses_only_the_steps_since_the_last_checkpoint(minutes, saved_step):
    fork(f"{FIT} --trainer.default_root_dir unbroken")
    fork(f"{FIT} --checkpoint_minutes {minutes} {hook('Signal', name='SIGKILL', step=9)}", -signal.SIGKILL)
    assert checkpoint("run")["global_step"] == saved_step
    Path("run/checkpoints/.last.ckpt.0123abcd.tmp").touch()
    with Path("run/metrics.csv").open("a") as file:
        file.write("1,1")  # a line torn by the kill
    fork(FIT)
    assert_same_run("run", "unbroken")
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]


def test_a_full_disk_leaves_the_previous_checkpoint_whole(capsys):
    run(f"{FIT} --trainer.default_root_dir unbroken")
    run(f"{FIT} {hook('FillDisk', step=8)}", 2)
    assert "Any earlier checkpoint is whole" in capsys.readouterr().err
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
    assert checkpoint("run")["global_step"] == 6
    run(FIT)
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize("name", ["SIGINT", "SIGUSR1"])
def test_other_signals_save_too(name):
    run(f"{FIT} {hook('Signal', name=name, step=2)}", 128 + signal.Signals[name])
    assert checkpoint("run")["global_step"] == 2


@pytest.mark.parametrize("limit", ["--trainer.max_steps 8", "--trainer.max_steps 6", hook("TimeUp", step=8)])
def test_a_run_that_a_limit_cut_short_continues_from_that_very_batch(limit):
    fit = f"{FIT} --lr_scheduler StepLR --lr_scheduler.step_size 1"
    run(f"{fit} --trainer.default_root_dir unbroken")
    run(f"{fit} {limit}")
    assert checkpoint("run")["global_step"] < 18
    run(fit)
    torch.testing.assert_close(checkpoint("run")["state_dict"], checkpoint("unbroken")["state_dict"], rtol=0, atol=0)


@pytest.mark.parametrize(("flags", "step"), [("--trainer.max_steps 4", 4), ("--trainer.check_val_every_n_epoch 5", 18)])
def test_the_final_weights_are_validated_even_if_that_is_interrupted(flags, step):
    run(f"{FIT} {flags} --trainer.default_root_dir unbroken")
    assert checkpoint("unbroken", "best")["global_step"] == step
    last_row, best = metrics("unbroken")[-1], read_json("unbroken/run.json")["best"]
    assert (int(last_row["epoch"]), float(last_row["val_accuracy"])) == (best["epoch"], pytest.approx(best["accuracy"]))
    interrupt(f"{FIT} {flags}", step, "validation")
    run(f"{FIT} {flags}")
    assert_same_run("run", "unbroken")


@pytest.mark.system
def test_ctrl_c_saves_though_it_ends_the_reader_of_the_output():
    flags = f"{FIT} --trainer.enable_progress_bar true {hook('Hold', step=3, file='held')}"
    command = [sys.executable, "-m", "magna_scale", *shlex.split(flags)]
    with subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE) as process:
        wait_for(Path("held").exists)
        process.stdout.close()
        process.send_signal(signal.SIGINT)
    assert (process.returncode, checkpoint("run")["global_step"]) == (130, 3)


def test_paths_may_change(tmp_path):
    write_ogb(tmp_path / "data")
    fit = f"{FIT} --data.dataset ogbn-arxiv --data.sampler.batch_size 10"
    run(f"{fit} --trainer.default_root_dir unbroken")
    interrupt(fit, 15)
    shutil.copytree("data", "copied", copy_function=shutil.copyfile)
    for gone in ("data", "stores"):
        shutil.rmtree(gone)
    Path("run").rename("moved")
    run(f"{fit} --data.root copied --data.store_dir other --data.num_workers 2 --trainer.default_root_dir moved")
    assert_same_run("moved", "unbroken")


@pytest.mark.parametrize("name", ["last", "best"])
def test_ckpt_path_alone_continues_a_run(name):
    run(f"{FIT} --trainer.precision bf16-mixed --trainer.default_root_dir unbroken")
    interrupt(f"{FIT} --trainer.precision bf16-mixed", 9)
    run(f"fit --ckpt_path run/checkpoints/{name}.ckpt --trainer.accelerator cpu --trainer.callbacks null")
    ended = "run" if name == "last" else next(Path("runs").iterdir())
    torch.testing.assert_close(checkpoint(ended)["state_dict"], checkpoint("unbroken")["state_dict"], rtol=0, atol=0)


@pytest.mark.parametrize("scheduler", ["WarmupCosineLR", "OneCycleLR --lr_scheduler.max_lr 0.1"])
@pytest.mark.parametrize("epochs", [2, 5])
def test_the_schedule_fits_a_new_epoch_limit(scheduler, epochs):
    fit = f"{FIT} --lr_scheduler {scheduler}"
    run(f"{fit} --trainer.max_epochs {epochs} {hook('Record', prefix='whole')} --trainer.default_root_dir whole")
    interrupt(fit, 8)
    run(f"{fit} --trainer.max_epochs {epochs} {hook('Record', prefix='rest')}")
    whole, rest = ([(step["lr"], step["nodes"]) for step in torch.load(f"{n}0.pt")] for n in ("whole", "rest"))
    assert rest == whole[8:]


@pytest.mark.parametrize("flags", ["", "--early_stopping.patience 1 --early_stopping.min_delta 0.9"])
def test_a_finished_run_stays_as_it_is_until_its_limit_is_raised(flags):
    run(f"{FIT} {flags}")
    shutil.copytree("run", "before")
    run(f"{FIT} {flags}")
    assert_same_run("run", "before")
    run(f"{FIT} {flags} --trainer.max_epochs 4 --early_stopping.patience 9")
    assert [row["epoch"] for row in metrics("run")] == ["0", "1", "2", "3"]


def test_another_experiment_is_refused_by_name(tmp_path, capsys):
    write_ogb(tmp_path / "data")
    write_ogb(tmp_path / "changed", seed=1)
    fit = f"{FIT} --data.dataset ogbn-arxiv"
    run(fit)
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    for flags, message in [
        ("--model.network.hops 3", "model.network.hops was 2 and is now 3."),
        ("--data.sampler.num_neighbors [2]", "data.sampler.num_neighbors was [5, 3] and is now [2]."),
        ("--data.sampler ClusterSampler", 'was "magna_scale.NeighborSampler" and is now "magna_scale.ClusterSampler".'),
        ("--data.root changed", "the data was ogbn-arxiv with fingerprint"),
        ("--data.dataset demo", "and is now demo with"),
        ("--optimizer.lr 0.1", "optimizer.lr was 0.01 and is now 0.1."),
        ("--lr_scheduler null", "and is now null."),
        ("--trainer.max_epochs 9 --trainer.fast_dev_run true", "Choose another"),
        ("--trainer.max_epochs 9 --trainer.enable_checkpointing false", "Choose another"),
        ("--trainer.max_epochs 9 --trainer.val_check_interval 99", "val_check_interval"),
        ("--seed_everything 1", "seed_everything was 0 and is now 1."),
        ("--trainer.max_epochs 2", "at or past trainer.max_epochs 2"),
    ]:
        run(f"{fit} {flags}", 2)
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("file", ["config.yaml", "metrics.csv", "checkpoints/best.ckpt"])
def test_files_of_a_run_that_cannot_continue_are_not_overwritten(file):
    Path("run/checkpoints").mkdir(parents=True)
    Path("run", file).write_text("mine")
    run(FIT, 2)
    assert Path("run", file).read_text() == "mine"


def test_testing_an_unfinished_run_says_so(capsys):
    interrupt(FIT, 8)
    run("test --ckpt_path run/checkpoints/best.ckpt --trainer.accelerator cpu")
    assert "has not finished" in capsys.readouterr().out


def test_under_slurm_a_requeue_finds_its_directory_and_ignores_hpc_checkpoints(monkeypatch):
    run(f"{FIT} --trainer.default_root_dir unbroken")
    unnamed = f"{FIT} --trainer.default_root_dir null"
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    Path("run").mkdir()
    Path("run/hpc_ckpt_1.ckpt").write_text("stale")
    run(FIT)
    run("test --ckpt_path run/checkpoints/best.ckpt --trainer.default_root_dir run --trainer.accelerator cpu")
    assert_same_run("run", "unbroken")

    run(f"{unnamed} {hook('Signal', name='SIGTERM', step=4)}", TERMINATED)
    run(unnamed)
    (run_dir,) = Path("runs").iterdir()
    assert_same_run(run_dir, "unbroken")
    run(f"{unnamed} --seed_everything 1")
    assert len(list(Path("runs").iterdir())) == 2
