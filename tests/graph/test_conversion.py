"""Conversion in bounded memory gives the store that one in memory gives, and float16 features."""

import shutil
import sys
import tracemalloc
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import table_files
import torch
from commands import QUIET, SMALL, predictions, run
from ogb_files import NODES, edit_text, write_ogb, write_papers

import magna_scale
from magna_scale import GraphDataModule, Tables, progress
from magna_scale.errors import InputError
from magna_scale.graph import external_sort
from magna_scale.graph.scratch import Scratch
from magna_scale.graph.source import Blocks, RawGraph
from magna_scale.graph.store import Store, write_store

PAPERS = "ogbn-papers100M"


@pytest.fixture
def tiny_budget(monkeypatch):
    """The options of a data module whose blocks have a few rows."""
    monkeypatch.setattr("magna_scale.readers.datasets.LEAST_MEMORY", 0)
    return {"memory_gb": 4e-6, "store_dir": "bounded"}


def store_of(name, **options):
    return GraphDataModule(name, **options).graph.store


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def raw_graph(edges, num_nodes, features=None, directed=True, **more):
    features = np.ones((num_nodes, 2), np.float32) if features is None else features
    splits = {"train": np.array([0]), "valid": np.array([1]), "test": np.array([2])}
    return RawGraph(features, np.zeros(num_nodes, int), edges, splits, 2, directed, {"features": "x"}, **more)


@pytest.mark.parametrize("seed", range(24))
def test_any_budget_gives_each_edge_once_and_in_order(tmp_path, seed):
    random = np.random.default_rng(seed)
    num_nodes, kinds, (directed, symmetrize) = int(random.integers(3, 400)), seed % 3 * 2, random.random(2) < 0.7
    rows = random.integers([num_nodes, num_nodes // 3 + 1, max(kinds, 1)], size=(random.choice([0, 1, 300]), 3))
    rows = random.permutation(np.concatenate([rows, rows[:20, [1, 0, 2]], rows[:1].repeat(200, axis=0)]))
    types = {"edge_types": rows[:, 2], "num_edge_types": kinds} if kinds else {}
    graph = raw_graph(rows[:, :2], num_nodes, directed=bool(directed), **types)
    for name, memory in [("whole", np.inf), ("bounded", random.choice([600, 5000]))]:
        write_store(tmp_path / name, "test", graph, bool(symmetrize), scratch=Scratch(tmp_path, memory))
    assert files_of("bounded") == files_of("whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bounded", "whole"]

    forward = {(target, source, kind) for source, target, kind in rows.tolist()}
    reverse = {(source, target, kind) for target, source, kind in forward if symmetrize or not directed}
    store, expected = Store(tmp_path / "bounded"), sorted(forward | reverse)
    targets = np.repeat(np.arange(num_nodes), np.diff(store.rowptr))
    assert list(zip(targets, store.col, store.edge_type if kinds else 0 * targets, strict=True)) == expected
    if directed and symmetrize:
        assert store.direction.tolist() == [(edge in reverse) * (1 + (edge in forward)) for edge in expected]
    else:
        assert store.direction is None


def test_keys_with_all_64_bits_are_sorted(tmp_path):
    keys = np.random.default_rng(0).integers(2**64, size=500, dtype=np.uint64)
    keys[:100] = 2**64 - 1 - np.arange(100, dtype=np.uint64)
    records = keys.copy().view([("key", np.uint64)])
    runs = external_sort.sorted_runs(np.split(records, 5), 500, records.dtype, 64, Scratch(tmp_path, 1000))
    assert np.concatenate([*runs])["key"].tolist() == sorted(keys.tolist())


def test_a_conversion_keeps_its_budget_whatever_the_edges_and_features(tmp_path):
    random, nodes, memory = np.random.default_rng(0), 50_000, 2e6
    edges = Blocks((200_000, 2), (random.integers(nodes, size=(5000, 2)) for _ in range(40)))
    features = Blocks((nodes, 100), (random.random((250, 100), np.float32) for _ in range(200)))
    graph = raw_graph(edges, nodes, features)
    tracemalloc.start()
    write_store(tmp_path / "store", "test", graph, scratch=Scratch(tmp_path, memory))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < memory < Store(tmp_path / "store").num_bytes / 10


def test_too_little_disk_and_too_many_nodes_are_refused_before_anything_is_read(tmp_path, monkeypatch):
    def unread(*shape):
        return Blocks(shape, map(pytest.fail, ["it was read"]))

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50e9))
    graph = raw_graph(unread(1_615_685_872, 2), 3, unread(111_059_956, 128))
    with pytest.raises(InputError, match=r"needs 74.8 GB in .*, which has 50\. .*data.feature_dtype float16"):
        write_store(tmp_path / "store", "test", graph, scratch=Scratch(tmp_path, 18e9))
    with pytest.raises(InputError, match="A store takes up to 2,147,483,647 nodes"):
        write_store(tmp_path / "store", "test", raw_graph(unread(1, 2), 3, unread(2**31, 0)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["ogbn-arxiv", "ogbn-products", PAPERS])
def test_ogb_in_small_blocks_gives_the_same_store(tmp_path, tiny_budget, name):
    write_ogb(tmp_path / "data", name)
    assert files_of(store_of(name, **tiny_budget).path) == files_of(store_of(name).path)
    assert len(list(Path("bounded").iterdir())) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [("3,120", "row 542 names node 120"), ("3,x", r"'x'.*past the first 5\d\d rows")],
)
def test_a_fault_in_a_later_block_is_placed(tmp_path, tiny_budget, line, message):
    folder, _ = write_ogb(tmp_path / "data")
    edit_text(folder / "raw/edge.csv.gz", lambda text: text + line)
    edit_text(folder / "raw/num-edge-list.csv.gz", lambda _: "542")
    with pytest.raises(InputError, match=message):
        store_of("ogbn-arxiv", **tiny_budget)
    assert not list(Path("bounded").iterdir())


def test_tables_in_small_blocks_give_the_same_store(tiny_budget):
    nodes, edges = table_files.learnable(2500)  # DuckDB hands over 2,048 rows at once
    for number, node in enumerate(nodes):
        node |= {"time": 1_700_000_000 + number, "pair": f"[{number}, 1]"}
        node["rate"] = "" if number % 7 == 0 else str(node["rate"]).replace(".", ",")
        node["size"] = round(node["size"])
    table_files.write_rows("graph/nodes.csv", [*nodes, nodes[5], {**nodes[0], "id": "é北"}])
    table_files.write_rows("graph/edges.csv", [*edges, {**edges[0], "source": "stranger"}])
    for unknown in ("add", "drop"):
        tables = Tables(category_columns=["colour"], fill_gaps="mean", duplicate_ids="first", unknown_nodes=unknown)
        whole, bounded = store_of("graph", tables=tables), store_of("graph", tables=tables, **tiny_budget)
        assert files_of(bounded.path) == files_of(whole.path)
        assert whole.num_nodes == 2501 + (unknown == "add")
        assert bounded.ids(slice(2499, 2501)).tolist() == ["n2499", "é北"]


@pytest.mark.parametrize("order", "CF")
def test_the_binary_layout_is_read_as_ogb_reads_it(tmp_path, monkeypatch, tiny_budget, order):
    monkeypatch.setitem(sys.modules, "outdated", None)  # or importing ogb asks the network for its version
    from ogb.nodeproppred import NodePropPredDataset

    folder, _ = write_papers(tmp_path / "data", order=order)
    store = store_of(PAPERS.lower(), symmetrize=False, **tiny_budget)
    (folder / "RELEASE_v1.txt").touch(), (folder / "processed").mkdir()
    dataset = NodePropPredDataset(PAPERS, str(tmp_path / "data"))
    (graph, labels), splits = dataset[0], dataset.get_idx_split()
    assert (store.name, store.num_classes, store.num_nodes) == (PAPERS, dataset.num_classes, graph["num_nodes"])
    targets = np.repeat(np.arange(NODES), np.diff(store.rowptr))
    assert set(zip(store.col, targets, strict=True)) == set(zip(*graph["edge_index"], strict=True))
    np.testing.assert_array_equal(store.features, graph["node_feat"])
    np.testing.assert_array_equal(store.labels, np.nan_to_num(labels[:, 0], nan=-1))
    assert (store.labels == -1).any()
    assert all(nodes.tolist() == sorted(splits[split]) for split, nodes in store.splits.items())


def flip_a_byte(folder):
    """In an archive that is not compressed, only the checksum shows it."""
    arrays = dict(np.load(path := folder / "raw/data.npz"))
    np.savez(path, **arrays)
    with zipfile.ZipFile(path) as archive:
        at = archive.getinfo("node_feat.npy").header_offset + 1000
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def resaved(file, **changes):
    def damage(folder):
        arrays = dict(np.load(folder / "raw" / file))
        changed = {name: change(arrays.pop(name)) for name, change in changes.items()}
        np.savez_compressed(folder / "raw" / file, **arrays, **{k: v for k, v in changed.items() if v is not None})

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "raw/data.npz").write_bytes((f / "raw/data.npz").read_bytes()[:-99]), "data.npz is truncated"),
        (flip_a_byte, "data.npz is truncated or damaged: Bad CRC"),
        (resaved("data.npz", edge_index=lambda _: None), "data.npz has no array edge_index"),
        (resaved("data.npz", edge_index=np.transpose), r"edge_index of shape \[541, 2\], where \[2, 541\] belongs"),
        (resaved("data.npz", edge_index=lambda edges: edges + 6), "data.npz: row .* names node 120"),
        (resaved("data.npz", edge_index=lambda edges: edges / 2), "edge_index holds float64, and not integers"),
        (resaved("node-label.npz", node_label=lambda y: y + 0.5), r"node-label.npz holds the label \d.5"),
        (resaved("node-label.npz", node_label=lambda y: y * np.nan), "in the train split, and has no label"),
    ],
)
def test_a_bad_binary_file_is_named(tmp_path, damage, message):
    damage(write_papers(tmp_path / "data")[0])
    with pytest.raises(InputError, match=message):
        store_of(PAPERS)
    assert not list(Path("stores").iterdir())


def test_float16_features_are_the_rounded_ones_in_a_store_of_their_own():
    whole, half = (GraphDataModule(feature_dtype=dtype) for dtype in ("float32", "float16"))
    assert half.graph.store.features.nbytes == whole.graph.store.features.nbytes / 2
    nodes = np.array([5, 3, 5999, 3])
    assert torch.equal(half.graph.features(nodes), whole.graph.features(nodes).half().float())
    scaled = GraphDataModule(feature_dtype="float16", standardize=True).graph
    np.testing.assert_allclose(
        scaled.scaler.nodes(scaled.features(scaled.split("train"))).std(0, correction=0), 1, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ([1, 2, 70_000], "from 1 to 70000, which float16 cannot hold"),
        ([1e-9, 2e-9, 3e-9], "which float16 would blur"),
        ([1000.1, 1000.2, 1000.3], "which float16 would blur"),
        ([2019, 2020, 2021], None),
        ([0.1, 0.1, 0.1], None),
    ],
)
def test_float16_refuses_a_column_that_it_would_spoil(values, problem):
    rows = "".join(f"{node},{node % 2},0.5,{value}\n" for node, value in enumerate(values))
    folder = table_files.write(nodes=f"id,label,fine,odd\n{rows}", edges="source,target\n0,1\n")
    if problem is None:
        assert store_of(folder, feature_dtype="float16").features[:, 1].tolist() == np.float16(values).tolist()
    else:
        with pytest.raises(InputError, match=rf"column 'odd' has values .*{problem}\. Scale that column"):
            store_of(folder, feature_dtype="float16")


def test_a_checkpoint_keeps_to_its_float16_store():
    run(f"fit {SMALL} --data.feature_dtype float16 --trainer.max_epochs 1 --trainer.default_root_dir run")
    run(f"predict --ckpt_path run/checkpoints/best.ckpt {QUIET}")
    written = [row[2] for row in predictions("run/predictions.parquet")]
    assert magna_scale.load("run").predict().probabilities.tolist() == written
    assert len(list(Path("stores").iterdir())) == 1
    other = magna_scale.load("run").predict(store_of("demo").path).probabilities
    assert 0 < np.abs(other - written).max() < 1e-3
    run(f"fit {SMALL} --data.feature_dtype float32 --trainer.default_root_dir run", status=2)


def test_every_bar_of_a_conversion_can_tell_the_time_left(monkeypatch):
    totals, tqdm = {}, progress.tqdm
    monkeypatch.setattr(progress, "tqdm", lambda **bar: totals.update({bar["desc"]: bar["total"]}) or tqdm(**bar))
    table_files.read(table_files.write())
    assert totals["Reading edges.csv"] == 4
    assert all(totals.values())
