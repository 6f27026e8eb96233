"""The GPU path, as far as it can be checked without a GPU. test_ops.py runs the kernels' suite on it."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from importlib import import_module

import numpy as np
import pytest
import torch
from allocation import peak_bytes
from backends import INTERPRETED, attention_diffusion, needs_triton
from commands import REPOSITORY
from forks import fork_call, fork_script
from graphs import KINDS, awkward_graph
from pretend_gpus import pretend_gpus
from test_ops import assert_matches_dense, inputs, with_gradients
from torch.testing import assert_close

import magna_scale
from magna_scale import MAGNA, Adjacency, GraphDataModule, NeighborSampler
from magna_scale.errors import InputError
from magna_scale.inference.exact.budget import Sizes, gpu_needs, holding_bytes, working_bytes
from magna_scale.inference.exact.in_memory import exact_logits
from magna_scale.ops import adjacency as sorting
from magna_scale.ops import attention, backends, reference
from magna_scale.sampling.loader import BatchLoader

pytestmark = [needs_triton, pytest.mark.triton]


@pytest.fixture
def launches(monkeypatch):
    """Send every tensor down the Triton backend, with launches that are noted and do nothing."""
    from magna_scale.ops import gpu

    noted = []
    monkeypatch.setattr(attention, "choose", lambda *_: gpu)
    monkeypatch.setattr(gpu.rows, "CHUNK", 256)
    for module in (gpu.rows, gpu.softmax):
        monkeypatch.setattr(module, "launch", lambda kernel, *_, **__: noted.append(kernel))
    return noted


def test_rows_that_start_and_end_anywhere_in_a_chunk(monkeypatch):
    monkeypatch.setattr("magna_scale.ops.gpu.rows.CHUNK", 4)
    degrees = torch.tensor([4, 0, 8, 1, 3, 5, 0, 6, 2, 141, 0])  # the hub has more chunks than a block has lanes
    target = torch.repeat_interleave(degrees)
    edge_index = torch.stack([target[torch.randperm(len(target))], target])
    assert_matches_dense(inputs(len(degrees), len(target), 2, 3), edge_index, torch.float32, "triton", hops=2)


@pytest.mark.parametrize(("heads", "channels"), [(11, 3), (3, 130), (2, 1100)])
def test_heads_that_take_several_programs(heads, channels, monkeypatch):
    monkeypatch.setattr("magna_scale.ops.gpu.rows.CHUNK", 4)
    tensors, edge_index = inputs(3, 20, heads, channels), torch.randint(3, (2, 20))
    tensors[0] /= channels**0.5
    assert_matches_dense(tensors, edge_index, torch.float32, "triton", hops=2)


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.system
def test_every_kernel_compiles_and_no_new_size_compiles_again(architecture, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, REPOSITORY / "tests/ops/compile_kernels.py", str(architecture)]
    first, *later = map(json.loads, subprocess.check_output(command, env=environment, text=True).splitlines())
    sources = "".join(path.read_text() for path in REPOSITORY.glob("magna_scale/ops/gpu/*.py"))
    assert first.keys() == set(re.findall(r"def (_\w+_kernel)\(", sources))
    assert later == [first] * 3
    # Only an offset within one node's heads may be a 32-bit product. Values are named after their variables.
    listings = "".join(path.read_text() for path in tmp_path.glob("cache/*/*.ttir"))
    assert set(re.findall(r"%([a-z]*)\w* = arith\.muli .* : (?:tensor<\S*x)?i32", listings)) == {"head", "cell"}


def test_memory_does_not_grow_as_edges_times_channels(launches):
    def peak(num_edges, width):
        tensors, edge_index = inputs(200, num_edges, 2, width), torch.randint(200, (2, num_edges))
        return peak_bytes(lambda: with_gradients(attention_diffusion, tensors, edge_index, hops=2))

    narrow, wide = (peak(120_000, width) - peak(20_000, width) for width in (8, 128))
    assert launches
    assert wide - narrow < 0.02 * 4 * 100_000 * 120


@pytest.mark.parametrize("kind", KINDS)
def test_a_device_sorts_as_the_cpu_does(kind):
    graph = Adjacency(*awkward_graph(kind))
    assert_close(sorting._sort_on_device(graph.col, graph.num_nodes), sorting.sort_by(graph.col, graph.num_nodes))
    assert_close(sorting._dst_on_device(graph.rowptr, graph.num_edges), graph.dst())
    theirs = graph.with_self_loops()
    for ours in map(sorting._looped_on_device, (graph, graph._moved(torch.clone))):  # only the copy knows its loops
        assert_close((ours.rowptr, ours.col, ours.edge_id), (theirs.rowptr, theirs.col, theirs.edge_id))


def test_the_triton_backends_host_code_keeps_to_the_device_and_never_waits(launches):
    """Commands on pretend GPUs take the reference backend, so this is where the code around the kernels runs."""
    graph = GraphDataModule(direction_as_relation=True).graph
    with pretend_gpus(2) as log:
        gpu = torch.device("cuda", 1)
        network = MAGNA(16, 16, 2, 5, num_relations=3, top_k=4, dropout=0.1, edge_dropout=0.1).to(gpu)
        log.clear()
        for batch in BatchLoader(graph, NeighborSampler([2], 2000), graph.store.splits["train"], seed=0, device=gpu):
            network(batch.x, batch.adjacency, batch.edge_type).sum().backward()
        assert {entry.kind for entry in log} == {"upload"}
        assert {parameter.grad.device for parameter in network.parameters()} == {gpu}
    assert len(set(launches)) == 5


@pytest.mark.parametrize("options", [{}, {"heads": 1}, {"top_k": 3}, {"num_relations": 3, "expansion": 4}])
def test_the_budgets_estimate_bounds_what_exact_inference_allocates(launches, options):
    graph = GraphDataModule(direction_as_relation="num_relations" in options).graph
    network, sizes = MAGNA(16, 128, 2, 5, **options).eval(), Sizes(6000, len(graph.store.col), 6000, 6000, 500)
    peak = peak_bytes(lambda: exact_logits(network, graph, np.arange(6000), 500))
    assert peak < working_bytes(network, sizes) + holding_bytes(network, sizes) < 2 * peak


def test_products_fits_in_ten_gigabytes_and_without_its_rows_in_four():
    nodes = 2_449_029
    least, with_rows = gpu_needs(MAGNA(100, 256, 3, 47), Sizes(nodes, 123_718_280, nodes, nodes, 4096))
    assert 3e9 < least < 4e9 < with_rows < 10e9


@pytest.mark.parametrize(
    ("device", "capability", "installed", "dtype", "obstacle"),
    [
        ("cuda", (9, 0), True, torch.float32, None),
        ("cuda", (9, 0), False, torch.float32, "not installed"),
        ("cuda", (7, 0), True, torch.float32, "capability 8.0"),
        ("cuda", (8, 0), True, torch.float64, "float64"),
        ("mps", None, True, torch.float32, "need a CUDA device"),
    ],
)
def test_auto_picks_triton_or_says_once_why_not(monkeypatch, caplog, device, capability, installed, dtype, obstacle):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(backends, "find_spec", lambda _: installed or None)
    backends.choose.cache_clear()
    try:
        chosen = {backends.choose("auto", torch.device(device), dtype) for _ in range(3)}
        assert chosen == {reference if obstacle else magna_scale.ops.gpu}
        assert [obstacle in message for message in caplog.messages] == [True] * bool(obstacle)
        if obstacle:
            with pytest.raises(InputError, match=obstacle):
                backends.choose("triton", torch.device(device), dtype)
    finally:
        backends.choose.cache_clear()


@pytest.mark.parametrize(
    ("lacking", "message"),
    [("compiler", "needs a C compiler"), ("named compiler", "needs a C compiler"), ("headers", "needs Python.h")],
)
def test_without_build_tools_auto_says_so_and_takes_the_reference(monkeypatch, caplog, tmp_path, lacking, message):
    if lacking == "compiler":
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
    elif lacking == "named compiler":
        monkeypatch.setenv("CC", str(tmp_path / "cc"))
    else:
        monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: {"include": str(tmp_path)})
    with pretend_gpus(), monkeypatch.context() as patch:
        patch.setattr(backends, "import_module", import_module)
        assert backends.choose("auto", torch.device("cuda", 0), torch.float32) is reference
    assert [message in line for line in caplog.messages] == [True]


def launch_without_a_driver():
    with pretend_gpus():
        backends.import_module = import_module
        with pytest.raises(InputError, match="Triton failed at its first kernel"):
            backends.choose("triton", torch.device("cuda", 0), torch.float32)
        assert backends.choose("auto", torch.device("cuda", 0), torch.float32) is reference


@pytest.mark.skipif(not INTERPRETED, reason="needs a machine on which Triton finds no driver")
@pytest.mark.system
def test_whatever_else_stops_triton_shows_before_the_first_step():
    assert "Using the slower reference backend" in fork_call(launch_without_a_driver, TRITON_INTERPRET="0")


@pytest.mark.skipif(not INTERPRETED, reason="with a GPU, `make gpu` runs it at full size")
@pytest.mark.system
def test_the_gpu_benchmark_runs_and_its_peers_agree():
    report = fork_script("benchmarks/gpu.py", "--device=cpu", "--shrink=1000")
    assert [report.count(name) for name in ("PyG gather and scatter", "torch.sparse", "exact inference")] == [2, 2, 2]
