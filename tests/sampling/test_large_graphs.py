"""What only large graphs meet, on small ones: edge budgets, hubs, hashing, 64-bit offsets and coarsening."""

import mmap
import tempfile
from collections import Counter
from functools import partial
from itertools import combinations, product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from allocation import peak_bytes
from scipy.stats import chisquare

from magna_scale import ClusterSampler, GraphDataModule, NeighborSampler
from magna_scale.errors import InputError
from magna_scale.graph import partition
from magna_scale.graph.graph import Graph
from magna_scale.graph.source import RawGraph
from magna_scale.graph.store import Store, write_store
from magna_scale.ops.cpu import simd
from magna_scale.ops.cpu.hops import hop
from magna_scale.sampling.drawing import random_state, within_budget
from magna_scale.sampling.loader import BatchLoader
from magna_scale.sampling.subgraph import HUB, induced

STATE = (0, 0), 0
bare_store = partial(SimpleNamespace, edge_type=None, edge_attr=None, num_edge_types=0, request=lambda *_: None)


def store_of(path, edges, num_nodes, symmetrize=True):
    splits = {"train": np.arange(2, num_nodes), "valid": np.array([0]), "test": np.array([1])}
    raw = RawGraph(np.zeros((num_nodes, 1), np.float32), np.zeros(num_nodes, int), np.array(edges), splits, 2, True, {})
    write_store(path, "test", raw, symmetrize)
    return Store(path)


def edges_of(subgraph):
    targets = np.repeat(subgraph.n_id, np.diff(subgraph.rowptr))
    return list(zip(subgraph.n_id[subgraph.col].tolist(), targets.tolist(), strict=True))


def test_a_budget_lowers_only_the_highest_counts():
    random = np.random.default_rng(0)
    for _ in range(200):
        counts, budget = random.geometric(0.1, random.integers(1, 20)) - 1, random.integers(150)
        kept = within_budget(counts, budget)
        assert kept.sum() == min(counts.sum(), budget)
        assert (kept <= counts).all()
        assert (kept[kept < counts] >= kept.max() - 1).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda **limit: NeighborSampler([4, 3], 512, **limit),
        lambda **limit: NeighborSampler([-1], 512, "directional", **limit),
        lambda **limit: ClusterSampler(12, 3, **limit),
    ],
    ids=["induced", "directional", "cluster"],
)
@pytest.mark.parametrize("max_edges", [1, 900])
def test_max_edges_bounds_a_batch_keeps_its_targets_and_is_logged(caplog, make, max_edges):
    graph = GraphDataModule(direction_as_relation=True).graph
    train = graph.store.splits["train"]
    whole = list(BatchLoader(graph, make(), train, seed=1))
    assert "max_edges" not in caplog.text
    caplog.clear()
    batches = list(BatchLoader(graph, make(max_edges=max_edges), train, seed=1))
    every_edge = set(zip(*graph.adjacency().edge_index().tolist(), graph.edge_type().tolist(), strict=True))
    for batch, uncut in zip(batches, whole, strict=True):
        assert torch.equal(batch.n_id[: batch.batch_size], uncut.n_id[: uncut.batch_size])
        assert batch.num_edges == min(max_edges, uncut.num_edges)
        found = set(zip(*batch.n_id[batch.edge_index].tolist(), batch.edge_type.tolist(), strict=True))
        assert len(found & every_edge) == batch.num_edges
    first, total = caplog.messages
    assert total.endswith(f" of {len(batches)} batches in epoch 0.")
    assert first.endswith(f"from batch 0, which keeps {max_edges}.")
    if getattr(make(), "subgraph_type", None) != "induced":  # there, fewer edges also reach fewer nodes
        assert f"least {sum(b.num_edges for b in whole) - sum(b.num_edges for b in batches):,} edges" in total


def test_a_node_over_the_budget_keeps_a_uniform_sample(tmp_path):
    store = store_of(tmp_path / "store", [(source, 0) for source in range(1, 6)], 6, symmetrize=False)
    drawn = Counter(frozenset(induced(store, np.arange(6), 1, 2, random_state((0, 0), i)).col) for i in range(1000))
    assert drawn.keys() == set(map(frozenset, combinations(range(1, 6), 2)))
    assert chisquare(list(drawn.values())).pvalue > 0.001


def test_small_batches_of_a_large_graph_hold_exactly_their_edges(tmp_path):
    """They take the hash table, the shared bits and the search of a hub's edges."""
    random, num_nodes = np.random.default_rng(0), 50_000
    spokes = product(random.choice(num_nodes, num_nodes // 2, replace=False).tolist(), [0, 777, num_nodes - 1])
    edges = [*spokes, *random.integers(num_nodes, size=(100_000, 2)).tolist()]
    store = store_of(tmp_path / "store", edges, num_nodes)
    position = {edge: at for at, edge in enumerate(map(tuple, Graph(store).adjacency().edge_index().T.tolist()))}
    for seed in range(20):
        seeds = np.append(random.choice(np.arange(1000, num_nodes - 1), 12, replace=False), num_nodes - 1)
        for kind in ("directional", "induced"):
            batch = NeighborSampler([3, 2], 13, kind).grow(store, seeds, random_state((seed, 0), 0))
            assert len(set(batch.n_id)) == len(batch.n_id) < num_nodes // 2 // HUB
            assert [position[edge] for edge in edges_of(batch)] == batch.edges.tolist()
        assert sorted(edges_of(batch)) == sorted(position.keys() & product(batch.n_id.tolist(), repeat=2))


@pytest.mark.parametrize("kind", ["induced", "directional"])
def test_a_batchs_memory_follows_neither_the_graph_nor_its_hub(kind):
    def peak(num_nodes):
        col = np.concatenate([np.arange(1, num_nodes), np.zeros(num_nodes - 1)]).astype(np.int32)
        rowptr = np.append(0, np.arange(num_nodes - 1, len(col) + 1))
        star = bare_store(rowptr=rowptr, col=col, num_nodes=num_nodes, direction=None)
        return peak_bytes(lambda: NeighborSampler([5, 3], 64, kind).grow(star, np.arange(1, 65), random_state(*STATE)))

    assert peak(3_000_000) < 1.1 * peak(30_000) < 200_000


def sparse_zeros(count, dtype):
    """Takes neither memory nor disk until it is touched."""
    with tempfile.TemporaryFile(dir=".") as file:
        file.truncate(count * np.dtype(dtype).itemsize)
        return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype)


def test_edges_past_32_bit_offsets_are_sampled_and_diffused():
    """Node 0 has 2³² edges, so an offset that wraps reads those, and finds source 0."""
    rowptr = np.array([0, 0, 2, 3, 4]) + np.array([0, 1, 1, 1, 1]) * 2**32
    col, weight = sparse_zeros(rowptr[-1], np.int32), sparse_zeros(rowptr[-1], np.float32)
    col[-4:], weight[-4:] = [2, 3, 3, 1], [0.25, 0.75, 1, 1]
    store = bare_store(rowptr=rowptr, col=col, num_nodes=4, direction=sparse_zeros(rowptr[-1], np.uint8))
    for kind in ("induced", "directional"):
        batch = NeighborSampler([2, 2], 1, kind).grow(store, np.array([1]), random_state(*STATE))
        assert edges_of(batch) == [(2, 1), (3, 1), (3, 2), (1, 3)]
        assert batch.edges.tolist() == list(range(2**32, 2**32 + 4))
    state, out = np.arange(4, dtype=np.float32).repeat(8).reshape(1, 4, 8), np.zeros((1, 4, 8), np.float32)
    hop(np.array([1, 4]), rowptr, col, weight[None, None], 0.0, state, state, out, 0, simd.tile(1, 8))
    assert out[0, :, 0].tolist() == [0, 2.75, 3, 1]


@pytest.mark.parametrize("symmetrize", [True, False])
def test_cutting_communities_is_as_good_as_cutting_nodes(monkeypatch, tmp_path, symmetrize):
    random, num_nodes = np.random.default_rng(0), 4000
    sources = random.integers(num_nodes - 200, size=40_000)  # the others have no edges
    near = sources // 100 * 100 + random.integers(100, size=len(sources))
    targets = np.where(random.random(len(sources)) < 0.8, near, random.permutation(sources))
    edges = random.permutation(num_nodes)[np.stack([sources, targets], 1)]
    store = store_of(tmp_path / "store", edges, num_nodes, symmetrize)
    direct = partition._partition(store, 10)
    monkeypatch.setattr(partition, "DIRECT_EDGES", 0)
    coarse = partition._partition(store, 10)
    assert not np.array_equal(coarse, direct)
    assert np.array_equal(coarse, partition._partition(store, 10))
    assert 320 <= np.bincount(coarse, minlength=10).min() <= np.bincount(coarse).max() <= 480
    kept = [np.equal(*parts[edges.T]).mean() for parts in (coarse, direct)]
    assert kept[0] > 0.95 * kept[1] > 0.7


@pytest.mark.parametrize("num_parts", [10, 40, 4000])
def test_streamed_parts_are_even_and_keep_communities_in_memory_that_follows_the_nodes(tmp_path, num_parts):
    random, num_nodes = np.random.default_rng(0), 4000
    sources = random.integers(num_nodes - 200, size=100_000)  # the others have no edges
    near = sources // 100 * 100 + random.integers(100, size=len(sources))
    targets = np.where(random.random(len(sources)) < 0.8, near, random.permutation(sources))
    edges = random.permutation(num_nodes)[np.stack([sources, targets], 1)]
    store = store_of(tmp_path / "store", edges, num_nodes)
    parts = partition.cached_parts(store, num_parts, "streaming")
    sizes = np.bincount(parts, minlength=num_parts) * num_parts / num_nodes
    assert 0.75 <= sizes.min() <= sizes.max() <= 1.25
    assert np.equal(*parts[edges.T]).mean() > 0.7 or num_parts == num_nodes
    assert peak_bytes(lambda: partition._streamed(store, num_parts)) < 80 * num_nodes < store.col.nbytes


def test_metis_is_refused_where_it_cannot_fit(monkeypatch):
    store = GraphDataModule().graph.store
    monkeypatch.setattr(partition, "usable_bytes", lambda: store.col.nbytes)
    with pytest.raises(InputError, match=r"Set data\.sampler\.partitioner to streaming"):
        ClusterSampler().prepare(store)
    ClusterSampler(partitioner="streaming").prepare(store)
