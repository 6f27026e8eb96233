"""Several types of node, from tables, from a HeteroData and from OGB."""

import sys
from pathlib import Path

import duckdb
import numpy as np
import pytest
import torch
import yaml
from commands import QUIET, SMALL, read_json, run
from ogb_files import NODES, write_ogb
from pretend_gpus import pretend_gpus
from table_files import read, scaled, write_rows
from torch_geometric.data import HeteroData

import magna_scale
from magna_scale import GraphDataModule, InputError, Tables

BEST = f"--ckpt_path run/checkpoints/best.ckpt {QUIET}"
KEYS = {
    "label_type": "user",
    "node_types": {"shop": None, "user": None, "product": {"nodes": "items.csv", "token_columns": ["tags"]}},
    "edge_types": {
        "buys": {"source_type": "user", "target_type": "product", "edge_columns": ["paid"]},
        "sells": {"source_type": "shop", "target_type": "product"},
    },
}


def write_shop(folder="graph", users=90):
    """Only the price of what a user buys tells the class. Users past 90 buy from a product of their own."""
    products = [{"id": n, "price": 1000 + 100 * (n % 2), "tags": f"t{n % 3}"} for n in range(10 + 2 * (users > 90))]
    write_rows(f"{folder}/user.csv", [{"id": n, "label": "ab"[n % 2], "age": 30 + n % 7} for n in range(users)])
    write_rows(f"{folder}/items.csv", products)
    buys = [{"source": n, "target": n % 10 if n < 90 else 10 + n % 2, "paid": n % 3} for n in range(users)]
    write_rows(f"{folder}/buys.csv", buys)
    write_rows(f"{folder}/sells.csv", [{"source": f"=s{n % 2}", "target": n} for n in range(10)])
    Path("shop.yaml").write_text(yaml.safe_dump({"data": {"dataset": "graph", "tables": KEYS}}))


def stored_edges(store):
    types, ids = store.type_names(np.arange(store.num_nodes)), store.ids()
    targets, listed = np.arange(store.num_nodes).repeat(np.diff(store.rowptr)), store.direction != 1
    rows = zip(store.col[listed], store.edge_type[listed], targets[listed], strict=True)
    return {(types[a], ids[a], store.relations[relation], types[b], ids[b]) for a, relation, b in rows}


def test_each_type_has_its_own_ids_columns_and_scaling():
    write_shop()
    data = GraphDataModule("graph", tables=Tables(**KEYS))
    store, x = data.graph.store, data.to_data().x.to_dense()
    assert (store.type_starts, len(stored_edges(store))) == ([0, 90, 100, 102], 100)
    assert {("user", "13", "buys", "product", "3"), ("shop", "=s1", "sells", "product", "3")} < stored_edges(store)
    # age, price, three tags, three types
    assert x[[91, 101]].tolist() == [[0, 1100, 0, 1, 0, 0, 1, 0], [0, 0, 0, 0, 0, 0, 0, 1]]
    assert x[:90, 1:].unique(dim=0).tolist() == [[0, 0, 0, 0, 1, 0, 0]]
    inputs = scaled(data).x.to_dense()
    assert torch.equal(inputs[:90, 1:], x[:90, 1:])
    assert inputs[store.splits["train"].copy(), 0].mean().abs() < 0.1
    assert store.features.size == 90 + 10


def test_every_command_speaks_of_the_users_ids_and_types(capsys):
    write_shop(), write_shop("grown", 100)
    fit = f"fit --config shop.yaml {SMALL} --data.sampler.batch_size 16 --trainer.max_epochs 16 --optimizer.lr 0.03"
    run(f"{fit} --trainer.default_root_dir run"), run("fit --config run/config.yaml --trainer.default_root_dir run")
    run(f"test {BEST}"), run(f"predict {BEST}"), run(f"predict {BEST} --embeddings --out all.csv")
    assert read_json("run/test.json")["accuracy"] == 1
    own = duckdb.read_parquet("run/predictions.parquet").df()
    assert (own.node_id.tolist(), {*own.node_type}) == ([str(n) for n in range(90)], {"user"})
    assert Path("all.csv").read_text().splitlines()[-1].startswith("'=s1,shop,,,,")

    predictor = magna_scale.load("run")
    grown = predictor.predict("grown")
    np.testing.assert_allclose(grown.probabilities[:90], np.stack(own.probabilities), atol=1e-5)
    assert grown.predictions[90:].tolist() == list("ab" * 5)
    some, everything = (predictor.predict(nodes=n, embeddings=True) for n in ([3, ("product", 3), "shop:=s0"], None))
    assert some.to_pandas()[["node_id", "node_type"]].values.tolist() == [
        ["3", "user"],
        ["3", "product"],
        ["=s0", "shop"],
    ]
    assert (some.predictions.tolist(), np.isnan(some.probabilities).sum(1).tolist()) == (["b", None, None], [0, 2, 2])
    np.testing.assert_allclose(some.embeddings, everything.embeddings[[3, 93, 100]], atol=1e-5)
    with pytest.raises(InputError, match="no node 'shop:3'"):
        predictor.predict(nodes=[("shop", 3)])
    run("analyze --ckpt_path run/checkpoints/best.ckpt --node 13")
    assert all(name in Path("run/analysis.html").read_text() for name in ("user:13", "product:3"))
    run(f"predict {BEST} --out graph/items.csv", status=2)
    assert "would replace or join a table" in capsys.readouterr().err


def test_a_gpu_scores_a_graph_with_types_as_the_cpu_does():
    write_shop()
    gpu = "--trainer.accelerator cuda --trainer.devices 1"
    with pretend_gpus():
        run(f"fit --config shop.yaml {SMALL} {gpu} --trainer.max_epochs 1 --trainer.default_root_dir run")
        run(f"test {BEST} {gpu} --out gpu.json")
    run(f"test {BEST}")
    assert read_json("gpu.json")["loss"] == pytest.approx(read_json("run/test.json")["loss"], rel=1e-3)


def test_mistakes_name_the_type(capsys):
    write_shop()
    for keys, message in [
        ({"label_type": None}, "label_type is None; set it to one of: shop, user, product"),
        ({"edge_types": {"buys": {"source_type": "users"}}}, "edge_types.buys.source_type is 'users'"),
        ({"node_types": KEYS["node_types"] | {"user": {"lable": "x"}}}, "node_types.user has the key 'lable'"),
    ]:
        with pytest.raises(InputError, match=message):
            read(**KEYS | keys)
    write_rows("graph/user.csv", [{"id": n, "label": "ab"[n % 2], "age": n or ""} for n in range(89)])
    run("prepare --config shop.yaml", status=2)
    problems, _, config = capsys.readouterr().err.partition("as --config:\n\n")
    assert "The keys of buys go under data.tables.edge_types.buys" in problems
    tables = yaml.safe_load(config)["data"]["tables"]
    assert (tables["edge_types"]["buys"]["unknown_nodes"], read(**tables).num_nodes) == ("drop", 101)


def hetero_data():
    data = HeteroData()
    data["author"].num_nodes, data["venue"].x = 20, torch.eye(4).to_sparse()
    data["paper"].x, data["paper"].y = 5 + torch.randn(50, 3), torch.randint(2, (50,))
    data["paper", "in", "venue"].edge_index = torch.stack([torch.arange(50), data["paper"].y + 2])
    data["author", "writes", "paper"].edge_index = torch.stack([torch.randint(20, (80,)), torch.randint(50, (80,))])
    return data


def test_a_hetero_data_trains_and_is_scored_whatever_its_order():
    data = hetero_data()
    predictor = magna_scale.fit(data, overrides={"trainer.max_epochs": 60, "trainer.enable_progress_bar": False})
    own = predictor.predict()
    assert (own.predictions == data["paper"].y.numpy()).mean() > 0.9
    grown = HeteroData.from_dict(dict(reversed(data.to_dict().items())))
    grown["paper"].x, grown["venue"].x, grown["author"].num_nodes = (
        torch.cat([data["paper"].x, torch.ones(1, 3)]),
        torch.eye(4),
        25,
    )
    del grown["paper"].y
    np.testing.assert_allclose(predictor.predict(grown).probabilities[:50], own.probabilities, atol=1e-5)
    grown["paper", "cites", "paper"].edge_index = torch.tensor([[0], [1]])
    with pytest.raises(InputError, match="edges of the type paper__cites__paper, and the checkpoint knows"):
        predictor.predict(grown)
    with pytest.raises(InputError, match="pass a HeteroData"):
        predictor.predict(data.to_homogeneous(node_attrs=[]))
    data["author", "writes", "paper"].edge_index[0, 0] = 20
    with pytest.raises(InputError, match="author node"):
        predictor.predict(data)


def test_edge_features_belong_to_their_type_of_edge():
    data, held, writes = hetero_data(), ("paper", "in", "venue"), ("author", "writes", "paper")
    data[writes].edge_attr = torch.randn(80, 2)
    predictor = magna_scale.fit(data, overrides={"trainer.max_epochs": 1, "trainer.enable_progress_bar": False})
    absent, empty, moved = data.clone(), data.clone(), data.clone()
    del absent[writes], moved[writes].edge_attr
    empty[writes].edge_index, empty[writes].edge_attr = torch.empty(2, 0, dtype=torch.long), torch.empty(0, 2)
    np.testing.assert_array_equal(predictor.predict(absent).probabilities, predictor.predict(empty).probabilities)
    moved[held].edge_attr = torch.randn(50, 2)
    with pytest.raises(InputError, match="takes 2 features for each edge of the type author__writes__paper, and gr"):
        predictor.predict(moved)


def test_mag_is_read_as_ogb_reads_it_and_scored_by_its_evaluator(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "outdated", None)  # or importing ogb asks the network for its version
    from ogb.nodeproppred import NodePropPredDataset

    folder, _ = write_ogb(tmp_path / "data", "ogbn-mag")
    store = GraphDataModule("ogbn-mag").graph.store
    np.save("text.npy", np.ones((NODES, 2)))
    assert GraphDataModule("ogbn-mag", feature_file="text.npy").graph.store.features.tolist() == [1] * 2 * NODES
    run(f"fit --config mag/neighbor {QUIET} --trainer.max_epochs 1 --trainer.default_root_dir run"), run(f"test {BEST}")
    assert read_json("run/test.json")["ogb"]["acc"] == pytest.approx(read_json("run/test.json")["accuracy"])

    (folder / "RELEASE_v2.txt").touch(), (folder / "processed").mkdir()
    dataset = NodePropPredDataset("ogbn-mag", str(tmp_path / "data"))
    (graph, labels), splits = dataset[0], dataset.get_idx_split()
    theirs = {
        (triple[0], a, "__".join(triple), triple[2], b)
        for triple, edges in graph["edge_index_dict"].items()
        for a, b in edges.T
    }
    assert stored_edges(store) == theirs
    assert (
        dict(zip(store.type_names(store.type_starts[:-1]), np.diff(store.type_starts), strict=True))
        == graph["num_nodes_dict"]
    )
    np.testing.assert_array_equal(store.dense.rows(np.arange(NODES)), graph["node_feat_dict"]["paper"])
    np.testing.assert_array_equal(store.labels[:NODES], labels["paper"][:, 0])
    assert all(nodes.tolist() == sorted(splits[split]["paper"]) for split, nodes in store.splits.items())
