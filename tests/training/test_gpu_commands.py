"""The commands on one GPU and on two. They are pretend ones, unless a test takes ``gpus`` and the machine has some."""

import os
import shutil
from contextlib import chdir, nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from commands import QUIET, SMALL, assert_same_run, checkpoint, hook, metrics, predictions, read_json, run
from forks import fork_call
from ogb_files import NODES, write_ogb
from pretend_gpus import LOG, pretend_gpus
from pytorch_lightning import Callback, Trainer

from magna_scale import MAGNA, Adjacency, GraphDataModule, NeighborSampler, NodeClassifier
from magna_scale.baselines import GCN
from magna_scale.graph.graph import Graph
from magna_scale.inference.exact import budget
from magna_scale.inference.exact import in_memory as exact
from magna_scale.sampling.loader import BatchLoader

GPU = "--trainer.accelerator cuda --trainer.devices 1 --trainer.enable_progress_bar false"
# Five batches an epoch, so that one of two ranks is padded.
TINY = f"{SMALL} --data.dataset ogbn-arxiv --data.sampler.batch_size 12 --data.chunk_size 16"
EVERY_OPTION = (
    "--data.direction_as_relation true --data.label_input true --data.standardize true --model.network.top_k 5 "
    "--model.consistency_weight 0.5 --model.label_smoothing 0.1 --model.class_weights balanced --tf32 true "
    "--trainer.gradient_clip_val 1 --early_stopping.patience 9 --model.consistency_warmup 4 "
    "--model.network.node_dropout 0.2 --model.network.degree_normalization true --data.feature_power 0.5"
)
STILL = "--model.network.dropout 0 --model.network.input_dropout 0 --model.network.edge_dropout 0"
SMOOTH = "--correct_and_smooth.enabled true --correct_and_smooth.num_smoothing_layers 3"
SMOOTH += " --correct_and_smooth.num_correction_layers 3"
BEST = "--ckpt_path run/checkpoints/best.ckpt"
FOREVER = (
    "magna_scale.training.callbacks.run_checkpoint.SHORT_EPOCH_SECONDS",
    np.inf,
)  # so that no count depends on the clock


@pytest.fixture
def gpus():
    """This machine's own, or else two pretend ones."""
    return nullcontext if torch.cuda.is_available() else lambda: pretend_gpus(2)


@pytest.fixture
def tiny(tmp_path):
    write_ogb(tmp_path / "data")


def assert_same_results(actual, expected):
    """Up to rounding, since the devices have different backends."""
    for path in Path(expected).iterdir():
        if path.suffix == ".json":
            ours, theirs = read_json(Path(actual, path.name)), read_json(path)
            assert ours == {**theirs, "loss": pytest.approx(theirs["loss"], rel=1e-4)}
        else:
            ours, theirs = (list(zip(*predictions(each), strict=True)) for each in (Path(actual, path.name), path))
            assert ours[:2] == theirs[:2]
            np.testing.assert_allclose(np.hstack(ours[2:]), np.hstack(theirs[2:]), atol=1e-4)


def score(flags, out, commands=("test", "predict")):
    for command in commands:
        embeddings = "--embeddings" * (command == "predict" and "sampled" not in flags)
        run(f"{command} {BEST} {flags} {embeddings} --out {out}/")


@pytest.mark.triton
def test_every_command_on_one_gpu_gives_the_cpus_results(tiny, gpus, capsys):
    variants, commands = ["", SMOOTH, "--data.evaluation sampled"], ("validate", "test", "predict")
    with gpus():
        run(f"prepare {TINY} {GPU}")
        run(f"fit {TINY} {EVERY_OPTION} {GPU} --trainer.default_root_dir run")
        for index, flags in enumerate(variants):
            score(f"{GPU} {flags}", f"gpu{index}", commands)
        run(f"analyze {BEST} {GPU} --node 3")
    assert "Ranks: 1 on cuda" in capsys.readouterr().out
    assert "GiB" in read_json("run/run.json")["hardware"]
    assert Path("run/analysis.html").exists()
    for index, flags in enumerate(variants):
        score(f"{QUIET} {flags}", f"cpu{index}", commands)
        assert_same_results(f"gpu{index}", f"cpu{index}")


def test_the_leaderboard_on_one_gpu_reports_its_hardware_and_tf32(tiny, monkeypatch):
    with pretend_gpus():
        run(f"leaderboard {TINY} {GPU} {SMOOTH} --tf32 true --trainer.max_epochs 1 --seeds 1 --out out")
    report = read_json("out/report.json")
    assert (report["hardware"], report["hyperparameters"]["tf32"]) == ("Pretend GPU (80 GiB)", True)


@pytest.mark.parametrize(
    "flags",
    [
        "--data.sampler ClusterSampler --data.sampler.num_parts 9 --data.sampler.batch_size 3 "
        "--data.sampler.num_neighbors [2]",
        "--data.sampler FullGraphSampler",
        "--model.network.add_self_loops false --data.direction_as_relation true --trainer.accumulate_grad_batches 2",
        "--model.network.shallow true --model.network.num_layers 2 --model.network.degree_normalization true",
        "--model.network magna_scale.baselines.GraphSAGE",
        "--model.network magna_scale.baselines.GCN",
    ],
)
def test_without_dropout_a_gpu_trains_as_the_cpu_does(tiny, flags):
    fit = f"fit {TINY} {STILL} {flags} --optimizer SGD --trainer.max_epochs 2"
    run(f"{fit} --trainer.default_root_dir cpu")
    with pretend_gpus():
        run(f"{fit} {GPU} --trainer.default_root_dir gpu")
    torch.testing.assert_close(checkpoint("gpu")["state_dict"], checkpoint("cpu")["state_dict"], rtol=1e-4, atol=1e-5)
    losses = ([float(row[key]) for row in metrics(name) for key in row if "loss" in key] for name in ("gpu", "cpu"))
    np.testing.assert_allclose(*losses, rtol=1e-4)


@pytest.mark.triton
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_a_gpu_run_learns_and_its_checkpoint_scores_alike_on_the_cpu(gpus, precision):
    network = "--auto false --model.network.hidden_channels 16 --model.network.heads 1 --optimizer.lr 0.02"
    network += " --trainer.max_epochs 8 --trainer.check_val_every_n_epoch 8"
    network += " --model.network.hops 3 --model.network.num_layers 1"
    with gpus():
        run(f"fit {GPU} {network} --trainer.precision {precision} --trainer.default_root_dir run")
        run(f"test {BEST} {GPU} --out gpu")
    run(f"test {BEST} {QUIET} --out cpu")
    accuracy = read_json("gpu/test.json")["accuracy"]
    assert accuracy > 0.7  # of five classes
    assert read_json("cpu/test.json")["accuracy"] == pytest.approx(accuracy, abs=0.002)


@pytest.mark.triton
def test_a_gpu_run_resumes_with_streamed_features_or_on_the_cpu(tiny, gpus):
    fit = f"fit {TINY} {STILL} --optimizer SGD --optimizer.momentum 0.9 --trainer.default_root_dir run"
    with gpus():
        run(f"{fit} {GPU} --data.features_on_gpu true --trainer.default_root_dir unbroken")
        run(f"{fit} {GPU} --data.features_on_gpu false {hook('Signal', name='SIGTERM', step=7)}", 143)
        shutil.copytree("run", "cpu")
        run(f"{fit} {GPU} --data.features_on_gpu false")
    assert_same_run("run", "unbroken")
    run(f"{fit} --trainer.default_root_dir cpu")
    torch.testing.assert_close(checkpoint("cpu")["state_dict"], checkpoint("run")["state_dict"], rtol=1e-4, atol=1e-5)


def test_a_step_on_one_gpu_never_waits(tiny, monkeypatch):
    monkeypatch.setattr(*FOREVER)
    with pretend_gpus():
        run(f"fit {TINY} {EVERY_OPTION} {GPU} --trainer.max_epochs 2 {hook('CountEvents')}")
    steps = read_json("events0.json")
    assert steps.pop(4)["wait download"] > 0  # the epoch's end
    assert steps == [{}] * 8


def commands_of_two_ranks():
    """Rank 1 has less free memory, and both must keep to that."""
    rank, places, budgets = int(os.environ["LOCAL_RANK"]), set(), set()

    def allocator_for_rows(network, sizes, allowed):
        allocator = budget.allocator_for_rows(network, sizes, allowed)
        places.add(allocator.device.type), budgets.add(allowed.gpu_bytes)
        return allocator

    two = f"{GPU} --trainer.devices 2"
    fit = f"fit {TINY} {EVERY_OPTION} {two} --trainer.max_time 01:00:00:00"
    with pretend_gpus(2, free_bytes=[80e9, 8e9][rank]), pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact, "allocator_for_rows", allocator_for_rows)
        patch.setattr(*FOREVER)
        run(f"{fit} {hook('CountEvents')} --trainer.default_root_dir run")
        score(two, "resident0"), score(f"{two} {SMOOTH}", "resident1")
        score(f"{two} --data.evaluation sampled", "resident2")
        assert (places, budgets) == ({"cuda"}, {6e9, 0.75 * (8e9 - 4 * NODES * (6 + 40))})

        places.clear()
        patch.setattr(budget, "holding_bytes", lambda *_: np.inf)
        streamed = "--data.features_on_gpu false"
        run(f"{fit} {streamed} {hook('Signal', name='SIGTERM', step=5, rank=1)} --trainer.default_root_dir two", 143)
        if rank == 0:
            shutil.copytree("two", "to_cpu")
        run(f"{fit} {streamed} --trainer.default_root_dir two")
        score(two, "streamed0"), score(f"{two} {SMOOTH}", "streamed1")
        score(f"{two} {streamed} --data.evaluation sampled", "streamed2")
        assert places == {"cpu"}

        for device, message in [("cpu", "No backend type"), (f"cuda:{1 - rank}", "this rank has")]:
            with pytest.raises(RuntimeError, match=message):
                dist.all_reduce(torch.ones(1, device=device))


@pytest.fixture(scope="module")
def two_gpus(tmp_path_factory):
    """The folder in which one pair of processes has run all commands."""
    with chdir(folder := tmp_path_factory.mktemp("two_gpus")):
        write_ogb(folder / "data")
        fork_call(commands_of_two_ranks, ranks=2)
    return folder


def test_two_gpus_score_as_the_cpu_does_with_resident_and_with_streamed_rows(two_gpus, monkeypatch):
    monkeypatch.chdir(two_gpus)
    for index, flags in enumerate(["", SMOOTH, "--data.evaluation sampled"]):
        score(f"{QUIET} {flags}", f"cpu{index}")
        for rows in ("resident", "streamed"):
            assert_same_results(f"{rows}{index}", f"cpu{index}")


def test_a_run_on_two_gpus_resumes_there_or_on_one_cpu(two_gpus, monkeypatch):
    monkeypatch.chdir(two_gpus)
    assert_same_run("two", "run")
    run(f"fit {TINY} {EVERY_OPTION} --trainer.max_time 01:00:00:00 --trainer.default_root_dir to_cpu")
    assert metrics("to_cpu")[0] == metrics("run")[0]
    assert [row["step"] for row in metrics("to_cpu")] == ["2", "5", "10"]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_step_on_two_gpus_never_waits_and_exchanges_only_counts_and_gradients(two_gpus, rank):
    steps = read_json(two_gpus / f"events{rank}.json")
    assert [any(name.startswith("wait") for name in step) for step in steps] == [False, False, True] * 2 + [False] * 2
    # Over gloo, which no GPU takes part in: the vote on signals, and the size and the value of max_time's verdict.
    step = {"nccl allreduce": 1, "nccl DDP allreduce": 1, "gloo allreduce": 1, "gloo broadcast": 2}
    assert [steps[index] for index in (0, 3, 4, 6, 7)] == [step] * 5


class Uploads(Callback):
    """The bytes that each validation uploads."""

    def __init__(self):
        self.sizes = []

    def on_validation_start(self, trainer, module):
        LOG.clear()

    def on_validation_end(self, trainer, module):
        self.sizes.append(sum(entry.bytes for entry in LOG))


@pytest.mark.parametrize("network", [MAGNA, GCN])
def test_validation_keeps_its_edges_on_the_gpu_and_takes_the_features_from_there(network, monkeypatch):
    built, build = [], Graph.adjacency
    monkeypatch.setattr(Graph, "adjacency", lambda self, **options: built.append(self) or build(self, **options))
    data, uploads = GraphDataModule(sampler=NeighborSampler([1], 3000), num_workers=0), Uploads()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    with pretend_gpus():
        Trainer(max_epochs=3, callbacks=[uploads], **quiet).fit(NodeClassifier(network(16, 8, 1, 5)), data)
    store = data.graph.store
    assert len(built) == 1
    assert uploads.sizes[1] == uploads.sizes[2] < store.features.nbytes / 4
    assert uploads.sizes[0] > uploads.sizes[1] + store.col.nbytes
    assert data.graph.resident is data.graph.kept_edges is None


@pytest.mark.parametrize("resident", [True, False])
def test_a_batch_is_the_cpus_and_each_part_is_uploaded_once(resident):
    graph, gpu = GraphDataModule(standardize=True, direction_as_relation=True).graph, torch.device("cuda", 1)
    arguments = graph, NeighborSampler([2], 1000), graph.store.splits["train"]
    expected = list(BatchLoader(*arguments, seed=0))
    with pretend_gpus(2) as log:
        if resident:
            graph.keep_features_on(gpu)
        log.clear()
        batches = list(BatchLoader(*arguments, seed=0, device=gpu, num_workers=2))
        parts = [(b.y, b.n_id, b.edge_type, b.adjacency.rowptr, b.adjacency.col, *[b.x][resident:]) for b in expected]
        assert sorted(entry.bytes for entry in log) == sorted(part.nbytes for batch in parts for part in batch)
        for sent, plain in zip(batches, expected, strict=True):
            assert (set(sent.keys()), sent.batch_size, sent.seed) == (set(plain.keys()), plain.batch_size, plain.seed)
            for key in ("x", "y", "edge_index", "edge_type", "n_id"):
                assert sent[key].device == gpu
                assert torch.equal(sent[key].cpu(), plain[key])


@pytest.mark.parametrize("device", [QUIET, GPU])
def test_training_magna_builds_no_edge_index(tiny, monkeypatch, device):
    monkeypatch.setattr(Adjacency, "edge_index", lambda _: pytest.fail("it was built"))
    with pretend_gpus():
        run(f"fit {TINY} {device} --trainer.max_epochs 1 --trainer.default_root_dir run")
    assert len(metrics("run")) == 1


class SavedSteps(Callback):
    steps = ()

    def on_save_checkpoint(self, trainer, *_):
        SavedSteps.steps += (trainer.global_step,)


@pytest.mark.parametrize(("seconds", "steps"), [(np.inf, (0, 15)), (0, (0, 5, 10, 15))])
def test_short_epochs_on_a_gpu_are_not_each_saved(tiny, monkeypatch, seconds, steps):
    monkeypatch.setattr(FOREVER[0], seconds)
    monkeypatch.setattr(SavedSteps, "steps", ())
    with pretend_gpus():
        run(f"fit {TINY} {GPU} --trainer.limit_val_batches 0 --trainer.callbacks+={__name__}.SavedSteps")
    assert SavedSteps.steps == steps


class NoteTF32(Callback):
    def on_train_start(self, *_):
        print(f"TF32 is {torch.backends.cuda.matmul.allow_tf32}")


@pytest.mark.parametrize(("flags", "expected"), [("", False), ("--tf32", True)])
def test_tf32_holds_for_the_command_alone(tiny, capsys, flags, expected):
    run(f"fit {TINY} {flags} --trainer.max_epochs 1 --trainer.callbacks+={__name__}.NoteTF32")
    assert f"TF32 is {expected}" in capsys.readouterr().out
    assert not torch.backends.cuda.matmul.allow_tf32
