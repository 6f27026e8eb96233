"""Several ranks on the CPU, over gloo."""

import atexit
import re
import shutil
import signal
import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from commands import QUIET, SMALL, assert_same_run, checkpoint, hook, metrics, predictions, read_json, run, spawn
from forks import fork, fork_call, free_port
from ogb_files import write_ogb
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy

from magna_scale import ClusterSampler, GraphDataModule, NodeClassifier
from magna_scale.cli import main
from magna_scale.training.launch import launch_ranks

# Seven batches an epoch: four steps, the last with a padded rank.
FIT = f"fit {SMALL} --data.sampler.batch_size 450 --trainer.default_root_dir run"


def in_turn(*commands):
    """In each rank of one fork. A forked process runs no exit handler by itself."""
    for command in commands:
        run(command)
    atexit._run_exitfuncs()


def assert_gloo_ends_before_python(output):
    """A thread of gloo's that frees a tensor during shutdown aborts the process, and a finished job fails."""
    assert re.search(r"[1-9]\d* gloo threads in the run", output)
    assert set(re.findall(r"(\d+) gloo threads at exit", output)) == {"0"}


def test_two_ranks_give_the_gradient_of_the_mean_over_both_batches(tmp_path):
    write_ogb(tmp_path / "data")
    sampler = "--data.sampler ClusterSampler --data.sampler.num_parts 41 --data.sampler.batch_size 1"
    still = "--optimizer.lr 0 --trainer.max_epochs 1 --data.dataset ogbn-arxiv --trainer.default_root_dir run"
    output = fork(f"fit {QUIET} --auto false {still} {sampler} {hook('Record', prefix='rank')}", ranks=2)
    assert "Ranks: 2 on cpu. Effective batch size: 2 parts." in output
    assert output.count("Converting") == 1
    assert "warn" not in output.lower()

    model = NodeClassifier.load_from_checkpoint("run/checkpoints/last.ckpt")
    batches = list(GraphDataModule("ogbn-arxiv", sampler=ClusterSampler(41, 1)).train_dataloader())
    pairs = [batches[at : at + 2] for at in range(0, 41, 2)]
    sizes = [sorted(batch.batch_size for batch in pair) for pair in pairs[:-1]]
    assert any(low == 0 < high for low, high in sizes)
    assert any(0 < low < high for low, high in sizes)
    for pair, *steps in zip(pairs, torch.load("rank0.pt"), torch.load("rank1.pt"), strict=True):
        logits = torch.cat([model(batch.x, batch.edge_index)[: batch.batch_size] for batch in pair])
        labels = torch.cat([batch.y[: batch.batch_size] for batch in pair])
        loss = torch.nn.functional.cross_entropy(logits, labels) if len(labels) else logits.sum()
        expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, [*model.parameters()])])
        assert [step["nodes"] for step in steps[: len(pair)]] == [batch.n_id.tolist() for batch in pair]
        for step in steps:
            torch.testing.assert_close(step["gradient"], expected)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(2, "--data.chunk_size 16"), (4, "--data.chunk_size 50"), (2, "--data.evaluation sampled")],
    ids=["exact", "more_ranks_than_heads_or_chunks", "sampled"],
)
def test_ranks_score_each_node_once_and_predict_as_one_rank_does(tmp_path, ranks, flags):
    write_ogb(tmp_path / "data")
    model = "--model.network.hidden_channels 9 --model.network.heads 3 --data.direction_as_relation true"
    run(f"{FIT} {model} --data.dataset ogbn-arxiv --data.sampler.batch_size 7")
    best = f"--ckpt_path run/checkpoints/best.ckpt {QUIET} {flags}"
    run(f"test {best} --out one/")
    run(f"predict {best} --out one/")
    many = f"{best} --out many/ --trainer.devices {ranks}"
    output = fork_call(partial(in_turn, f"test {many} {hook('GlooThreads')}", f"predict {many}"), ranks=ranks)
    assert_gloo_ends_before_python(output)
    one, many = read_json("one/test.json"), read_json("many/test.json")
    assert many == {**one, "nodes": 31, "loss": pytest.approx(one["loss"])}
    assert predictions("many/predictions.parquet") == predictions("one/predictions.parquet")


@pytest.mark.system
def test_two_ranks_interrupted_in_every_way_end_as_the_unbroken_run():
    fit = f"{FIT} --trainer.devices 2 --trainer.max_epochs 5 {hook('Slow', rank=1, seconds=0.05)}"
    port = free_port()
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    whole = f"fit {SMALL} --data.sampler.batch_size 450 --trainer.max_epochs 5 {hook('GlooThreads')}"
    assert_gloo_ends_before_python(spawn(whole, launcher=torchrun))
    (unbroken,) = Path("runs").iterdir()
    forked, killed = partial(fork, ranks=2), {-signal.SIGKILL, 1}  # the survivor must fail, and not wait
    # Each row leaves a later step than the one before, so a row that fails to start cannot pass.
    for start, name, step, during, rank, status, saved_step in [
        (forked, "SIGTERM", 2, "backward", 0, 143, 2),  # mid-epoch, while the other rank is still busy
        (forked, "SIGUSR1", 4, "backward", 1, 128 + signal.SIGUSR1, 4),  # on an epoch's last batch
        (forked, "SIGTERM", 8, "validation", 1, 143, 8),
        (spawn, "SIGKILL", 15, "backward", 1, None, 12),
        (forked, "SIGKILL", 19, "backward", 0, killed, 16),
    ]:
        start(f"{fit} {hook('Signal', name=name, step=step, during=during, rank=rank)}", status)
        assert checkpoint("run")["global_step"] == saved_step
        assert read_json("run/run.json")["finished"] is False
    forked(fit)
    assert_same_run("run", unbroken)


def test_the_number_of_ranks_may_change_mid_epoch(small_graph):
    fit = f"{FIT} {small_graph} --data.sampler.batch_size 22"
    run(f"{fit} {hook('Record', prefix='whole')} --trainer.default_root_dir whole")
    whole = torch.load("whole0.pt")
    run(f"{fit} {hook('Signal', name='SIGTERM', step=3)}", 143)
    fork(f"{fit} {hook('Signal', name='SIGTERM', step=6)}", 143, ranks=2)
    assert checkpoint("run")["magna_scale"]["place"] == {"epoch": 1, "position": 2, "validating": False}
    shutil.copytree("run", "two")

    run(f"{fit} {hook('Record', prefix='one')}")
    assert [(s["lr"], s["nodes"]) for s in torch.load("one0.pt")] == [(s["lr"], s["nodes"]) for s in whole[9:]]
    assert [row["epoch"] for row in metrics("run")] == ["0", "1", "2"]

    fork(f"{fit} {hook('Record', prefix='two')} --trainer.default_root_dir two", ranks=2)
    steps = zip(torch.load("two0.pt"), torch.load("two1.pt"), strict=True)
    batches = [rank["nodes"] for step in steps for rank in step]
    del batches[13], batches[5]  # the padding at each epoch's end
    assert batches == [step["nodes"] for step in whole[9:]]


def test_ranks_that_cannot_connect_name_the_variable_that_helps():
    command = partial(main, [*FIT.split(), "--trainer.devices=2"])
    output = fork_call(command, status=2, ranks=2, GLOO_SOCKET_IFNAME="absent0")
    assert output.count("set GLOO_SOCKET_IFNAME to a network interface") == 2
    assert "Traceback" not in output


def print_timeouts():
    strategy = DDPStrategy(timeout=timedelta(hours=6))
    ranks = launch_ranks(Trainer(accelerator="cpu", devices=2, strategy=strategy, logger=False))
    print(ranks.group._get_backend(torch.device("cpu")).options._timeout)
    atexit._run_exitfuncs()


def test_ranks_wait_for_each_other_as_long_as_the_strategy_says():
    assert fork_call(print_timeouts, ranks=2).count("6:00:00") == 2


def fail_alone_and_hang_at_exit():
    with (
        mock.patch("magna_scale.job.ranks.EXIT_SECONDS", 1),
        mock.patch("torch.distributed.destroy_process_group", partial(time.sleep, 60)),  # as over NCCL
    ):
        try:
            run(f"{FIT} --trainer.devices 2 {hook('RunOutOfMemory', rank=1)}")
        finally:
            atexit._run_exitfuncs()


def test_a_rank_that_fails_alone_does_not_wait_for_the_others_at_exit():
    fork_call(fail_alone_and_hang_at_exit, status=-signal.SIGALRM, ranks=2)
