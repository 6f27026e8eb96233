import copy
import itertools
import pickle
import threading
from collections import Counter

import dense
import numpy as np
import pytest
import torch
from ogb_files import NODES, write_ogb
from scipy.stats import chisquare
from torch_geometric.data import Batch, Data
from torch_geometric.transforms import AddSelfLoops

from magna_scale import MAGNA, Adjacency, ClusterSampler, FullGraphSampler, GraphDataModule, NeighborSampler
from magna_scale.graph.source import RawGraph
from magna_scale.graph.store import Store, write_store
from magna_scale.sampling.loader import BatchLoader
from magna_scale.sampling.prefetch import prefetch

SAMPLERS = {
    "induced": NeighborSampler([3, 2], 16),
    "directional": NeighborSampler([3, 0, -1], 16, "directional"),
    "metis": ClusterSampler(11, 3),
    "random": ClusterSampler(11, 3, "random"),
    "outside": ClusterSampler(11, 3, num_neighbors=[2, 1]),
    "one_node_parts": ClusterSampler(NODES, 7),
    "full": FullGraphSampler(),
}
every_sampler = pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)


@pytest.fixture
def graph(tmp_path):
    write_ogb(tmp_path)
    return GraphDataModule("ogbn-arxiv", root=tmp_path, direction_as_relation=True).graph


def loader(graph, sampler, epoch=0, seed=3, **options):
    batches = BatchLoader(graph, sampler, graph.store.splits["train"], seed=seed, **options)
    batches.set_epoch(epoch)
    return batches


def contents(batches):
    return [(b.n_id.tolist(), b.edge_index.tolist(), b.batch_size, b.seed) for b in batches]


def typed_edges(store):
    targets = np.repeat(np.arange(store.num_nodes), np.diff(store.rowptr))
    return set(zip(store.col.tolist(), targets.tolist(), store.direction.tolist(), strict=True))


@every_sampler
def test_batches_are_subgraphs_and_each_training_node_is_a_target_once(graph, sampler):
    store, edges = graph.store, typed_edges(graph.store)
    for epoch in range(3):
        batches, targets = list(loader(graph, sampler, epoch)), []
        assert len(batches) == len(loader(graph, sampler))
        for batch in batches:
            n_id, size = batch.n_id.tolist(), batch.batch_size
            found = list(zip(*batch.n_id[batch.edge_index].tolist(), batch.edge_type.tolist(), strict=True))
            assert len(set(n_id)) == len(n_id)
            assert len(set(found)) == len(found)
            assert set(found) <= edges
            if sampler is not SAMPLERS["directional"]:
                assert set(found) == {edge for edge in edges if edge[0] in n_id and edge[1] in n_id}
            np.testing.assert_array_equal(batch.x, store.features[n_id])
            assert batch.y.tolist() == store.labels[n_id[:size]].tolist() + [-1] * (len(n_id) - size)
            targets += n_id[:size]
        assert sorted(targets) == store.splits["train"].tolist()


@every_sampler
def test_a_batchs_adjacency_is_its_edge_index(graph, sampler):
    model = MAGNA(6, 8, 1, 3, num_relations=3)
    for batch in loader(graph, sampler):
        ours, theirs = (model(batch.x, edges, batch.edge_type) for edges in (batch.adjacency, batch.edge_index))
        assert torch.equal(ours, theirs)


@every_sampler
def test_batches_depend_on_seed_and_epoch_alone(graph, sampler):
    expected = contents(loader(graph, sampler, epoch=2))
    torch.manual_seed(99)
    np.random.seed(99)
    for num_workers in (0, 3):
        assert contents(loader(graph, sampler, epoch=2, num_workers=num_workers)) == expected
    for other in (loader(graph, sampler, epoch=1), loader(graph, sampler, epoch=2, seed=4)):
        same_nodes = [sorted(b.n_id.tolist()) for b in other] == [sorted(b[0]) for b in expected]
        assert same_nodes == sampler.constant


@every_sampler
@pytest.mark.parametrize("world_size", [2, 3, 5])
def test_ranks_share_out_the_same_batches_in_equally_many_steps(graph, sampler, world_size):
    expected = contents(loader(graph, sampler))
    shares = [contents(loader(graph, sampler, rank=rank, world_size=world_size)) for rank in range(world_size)]
    interleaved = [batch for step in zip(*shares, strict=True) for batch in step]
    assert interleaved[: len(expected)] == expected
    assert [batch[2] for batch in interleaved[len(expected) :]] == [0] * (-len(expected) % world_size)


@pytest.mark.parametrize("consumed", [1, 4])
def test_the_loaders_state_counts_batches_consumed_and_not_prefetched(graph, consumed):
    sampler = SAMPLERS["induced"]
    first, resumed = loader(graph, sampler, epoch=2, num_workers=3), loader(graph, sampler)
    list(itertools.islice(first, consumed))
    assert first.state_dict() == {"epoch": 2, "position": consumed}
    resumed.load_state_dict(first.state_dict())
    early = iter(resumed)  # Lightning makes the iterator before it names the epoch
    resumed.set_epoch(2 + (consumed == 4))
    expected = contents(loader(graph, sampler, 3)) if consumed == 4 else contents(loader(graph, sampler, 2))[1:]
    assert contents(early) == expected


@every_sampler
@pytest.mark.parametrize("world_size", [1, 4])
def test_working_ahead_into_later_epochs_changes_no_batch(graph, sampler, world_size):
    share = {"rank": world_size - 1, "world_size": world_size}
    batches = loader(graph, sampler, num_workers=3, num_epochs=9, **share)
    for epoch in (0, 1, 2, 2, 7, 8):
        batches.set_epoch(epoch)
        assert contents(batches) == contents(loader(graph, sampler, epoch, **share))
        next(iter(batches))  # an abandoned pass
    assert contents(pickle.loads(pickle.dumps(batches))) == contents(batches)


def test_each_batch_is_drawn_once_and_the_next_epochs_are_under_way(graph, monkeypatch):
    drawn, start = [], BatchLoader._start
    monkeypatch.setattr(BatchLoader, "_start", lambda self, key: drawn.append(key) or start(self, key))
    batches = loader(graph, NeighborSampler([2], 60), num_workers=2, num_epochs=4)  # one step an epoch
    for epoch in range(4):
        batches.set_epoch(epoch)
        next(iter(batches))  # Lightning does not run the iterator to its end
        for future in batches._ahead.batches.values():
            future.result()
        assert sorted(drawn) == [(each, 0) for each in range(min(epoch + 3, 4))]


READERS = {
    "attribute": lambda batch: batch.edge_index,
    "key": lambda batch: batch["edge_index"],
    "get": lambda batch: batch.get("edge_index"),
    "items": lambda batch: dict(iter(batch))["edge_index"],
    "dict": lambda batch: Data(**batch.to_dict()).edge_index,
    "copy": lambda batch: copy.copy(batch).edge_index,
    "clone": lambda batch: batch.clone().edge_index,
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)).edge_index,
    "move": lambda batch: batch.to("cpu").edge_index,
    "transform": lambda batch: AddSelfLoops()(batch).edge_index[:, : -len(batch.x)],
    "collate": lambda batch: Batch.from_data_list([batch]).edge_index,
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_edge_index_is_built_for_whoever_reads_it(graph, monkeypatch, read):
    built, build = [], Adjacency.edge_index
    monkeypatch.setattr(Adjacency, "edge_index", lambda self: built.append(self) or build(self))
    batch = next(iter(loader(graph, SAMPLERS["induced"]))).to(torch.device("cpu"))
    assert "edge_index" in batch
    assert not built
    assert torch.equal(read(batch), build(batch.adjacency))
    assert batch.num_edges == batch.adjacency.num_edges


def test_fan_outs_hold_hop_by_hop(graph):
    degree = np.diff(graph.store.rowptr)
    for batch in loader(graph, NeighborSampler([4, 2], 5, "directional")):
        source, target = batch.edge_index.numpy()
        first_hop = set(source[target < batch.batch_size])
        limits = [4 if node < batch.batch_size else 2 if node in first_hop else 0 for node in range(len(batch.x))]
        assert np.bincount(target, minlength=len(limits)).tolist() == np.minimum(limits, degree[batch.n_id]).tolist()


@pytest.mark.parametrize("options", [{}, {"degree_normalization": True, "shallow": True}])
def test_unlimited_fan_out_gives_the_full_graphs_output(graph, options):
    model = MAGNA(6, 8, 1, 3, hops=2, num_relations=3, **options)
    whole = model(graph.features(np.arange(NODES)), graph.adjacency(), graph.edge_type())
    for batch in loader(graph, NeighborSampler([-1, -1], 4, "directional")):
        out = model(batch.x, batch.adjacency if options else batch.edge_index, batch.edge_type)[: batch.batch_size]
        torch.testing.assert_close(out, whole[batch.n_id[: batch.batch_size]])


@every_sampler
def test_a_batch_and_its_copies_have_the_whole_graphs_degrees(graph, sampler):
    expected = dense.degrees(graph.adjacency().edge_index(), NODES).int()
    batch = next(iter(loader(graph, sampler)))
    pickled = pickle.dumps(batch.adjacency)
    assert b"Store" not in pickled
    for adjacency in (batch.adjacency, copy.deepcopy(batch).adjacency, pickle.loads(pickled)):
        assert torch.equal(adjacency.with_self_loops().degrees(), expected[batch.n_id])


@pytest.mark.parametrize(("degree", "fan_out"), [(6, 3), (40, 1), (25, 23)], ids=["floyd", "one", "selection"])
def test_every_set_of_neighbors_is_equally_likely(tmp_path, degree, fan_out):
    hubs = np.arange(degree, degree + 500)  # each has the nodes below `degree` as its neighbors
    edges, count = np.array(list(itertools.product(range(degree), hubs))), hubs[-1] + 1
    splits = {"train": hubs, "valid": np.array([0]), "test": np.array([1])}
    raw = RawGraph(np.zeros((count, 1), np.float32), np.zeros(count, int), edges, splits, 2, True, {})
    write_store(tmp_path / "store", "stars", raw, symmetrize=False)
    store, drawn = Store(tmp_path / "store"), Counter()
    for epoch in range(12):
        batch_at = NeighborSampler([fan_out], 50, "directional").epoch(store, hubs, (0, epoch))
        for batch in map(batch_at, range(10)):
            drawn.update(map(frozenset, batch.n_id[batch.col].reshape(-1, fan_out).tolist()))
    assert drawn.keys() == set(map(frozenset, itertools.combinations(range(degree), fan_out)))
    assert chisquare(list(drawn.values())).pvalue > 0.001


@pytest.mark.parametrize("hops", [1, 2])
def test_only_a_clusters_targets_and_then_the_new_nodes_draw_neighbors(graph, hops):
    rowptr, col = graph.store.rowptr, graph.store.col
    plain, grown = (loader(graph, ClusterSampler(30, 1, num_neighbors=each)) for each in (None, [-1] * hops))
    for parts, batch in zip(plain, grown, strict=True):
        nodes, drawing = set(parts.n_id.tolist()), parts.n_id[: parts.batch_size].tolist()
        for _ in range(hops):
            drawing = {source for node in drawing for source in col[rowptr[node] : rowptr[node + 1]]} - nodes
            nodes |= drawing
        assert set(batch.n_id.tolist()) == nodes
        assert torch.equal(batch.n_id[: len(parts.n_id)], parts.n_id)


def test_a_clusters_target_draws_at_most_its_fan_out(graph):
    plain, grown = (loader(graph, ClusterSampler(30, 1, num_neighbors=each)) for each in (None, [1]))
    gains = [(len(batch.x) - len(parts.x), parts.batch_size) for parts, batch in zip(plain, grown, strict=True)]
    assert all(gain <= targets for gain, targets in gains)
    assert sum(gain for gain, _ in gains) > 30


def test_cached_parts_keep_more_edges_than_random_ones():
    graph = GraphDataModule().graph
    metis, random = (
        sum(batch.num_edges for batch in loader(graph, ClusterSampler(20, 1, name))) for name in ("metis", "random")
    )
    assert metis > 5 * random


def test_the_next_batch_is_made_while_the_caller_holds_one():
    made = [threading.Event() for _ in range(5)]
    results = prefetch(lambda position: made[position].set() or position, range(5), 1)
    assert next(results) == 0
    assert made[1].wait(30)
    assert not made[2].is_set()
    assert list(results) == [1, 2, 3, 4]


def test_an_error_in_a_sampling_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(prefetch(lambda position: 1 / (position - 2), range(5), 2))
