"""The same graph from every source, with its files and columns found without keys."""

import tracemalloc
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import io, sparse
from table_files import kinds_of, read, write

import magna_scale
from magna_scale import GraphDataModule, InputError, Tables

ROWS = np.arange(40)
NODES = pd.DataFrame({"id": ROWS, "label": np.resize(["cat", "dog"], 40), "age": 20.5 + ROWS % 9})
EDGES = pd.DataFrame({"source": ROWS[:-3], "target": ROWS[3:]})
QUICK = {"trainer.max_steps": 2, "trainer.accelerator": "cpu", "trainer.enable_progress_bar": False}


def assert_is_the_graph(store):
    sources, targets = store.col[store.direction == 0], ROWS.repeat(np.diff(store.rowptr))[store.direction == 0]
    assert (sources.tolist(), targets.tolist()) == (EDGES.source.tolist(), EDGES.target.tolist())
    assert (store.labels.tolist(), store.features.tolist()) == ((ROWS % 2).tolist(), NODES[["age"]].values.tolist())


def save(**tables):
    Path("graph").mkdir(exist_ok=True)
    for name, table in tables.items():
        table.to_csv(f"graph/{name}.csv", index=False)


def network(kind=nx.DiGraph):
    graph = kind()
    graph.add_nodes_from(NODES.set_index("id").to_dict("index").items())
    graph.add_edges_from(EDGES.values.tolist())
    return graph


WRITERS = {
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "json": lambda table, path: table.to_json(path, orient="records"),
    "xlsx": lambda table, path: table.to_excel(path, index=False, startrow=2),
    "txt": lambda table, path: table.to_csv(path, sep=" ", index=False),
    "parquet": lambda table, path: table.astype({table.columns[1]: "category"}).to_parquet(path),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_other_formats(suffix):
    save()
    WRITERS[suffix](NODES, f"graph/nodes.{suffix}")
    WRITERS[suffix](EDGES, f"graph/edges.{suffix}")
    assert_is_the_graph(read())


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_text_in_a_named_encoding(encoding):
    tables = {"nodes": NODES.replace("cat", "café"), "edges": EDGES}
    write(**{name: table.to_csv(index=False).encode(encoding) for name, table in tables.items()})
    assert read(encoding=encoding).classes == ["café", "dog"]


def test_sparks_quoting():
    write(nodes='id,label\n1,"24\\" wide, oak"\n2,b\n', edges="source,target\n")
    assert read().classes == ['24" wide, oak', "b"]


@pytest.mark.parametrize("suffix", ["graphml", "gexf", "gml"])
def test_a_file_of_a_graph_as_the_dataset_or_alone_in_its_folder(suffix):
    save()
    graph = network()
    for _, attributes in graph.nodes(data=True):  # label is a node's name in two of these formats
        attributes["kind"] = attributes.pop("label")
    getattr(nx, f"write_{suffix}")(graph, f"graph/pets.{suffix}")
    for dataset in ("graph", f"graph/pets.{suffix}"):
        assert_is_the_graph(read(dataset, label_column="kind"))


def test_one_file_of_nodes_and_edges():
    save(all=pd.concat([NODES.rename(columns={"id": "_id"}), EDGES.set_axis(["_start", "_end"], axis=1)]))
    assert_is_the_graph(read("graph/all.csv"))
    with pd.ExcelWriter("book.xlsx") as book:
        EDGES.to_excel(book, sheet_name="Edges", index=False)
        NODES.to_excel(book, sheet_name="Nodes", index=False)
    assert_is_the_graph(read("book.xlsx"))


@pytest.mark.parametrize("first", [0, 1])
def test_matrix_market_counts_as_the_nodes_do(first):
    save(nodes=NODES.assign(id=ROWS + first))
    io.mmwrite("graph/links.mtx", sparse.coo_array((np.ones(37), EDGES.values.T), (40, 40)))
    assert_is_the_graph(read())


@pytest.mark.parametrize(
    ("id_name", "ends"),
    [
        ("account_id", ["from_account", "to_account"]),
        ("Id", ["Source", "Target"]),
        ("petId:ID(Pet)", [":START_ID(Pet)", ":END_ID(Pet)"]),
        ("fips", ["id1", "id2"]),
        ("id", ["Pet.id", "Pet.id"]),
        ("node", ["fan", "idol"]),
    ],
)
def test_files_ids_and_ends_are_found(id_name, ends):
    edges = (1000 + 7 * EDGES).set_axis(ends, axis=1)
    edges.insert(2 if id_name == "fips" else 1, "years", 3)
    save(pets=NODES.assign(id=1000 + 7 * ROWS).rename(columns={"id": id_name}).iloc[:, ::-1], follows=edges)
    assert_is_the_graph(read())


@pytest.mark.parametrize("header", [True, False])
def test_the_ends_may_be_written_target_first_or_without_a_header(header):
    save(nodes=NODES.assign(id=[f"p{row}" for row in ROWS]))
    edges = EDGES.map("p{}".format).set_axis(["src", "dst"], axis=1)
    edges.iloc[:, :: -1 if header else 1].to_csv("graph/edges.csv", index=False, header=header)
    assert_is_the_graph(read())


@pytest.mark.parametrize("first", [0, 1])
def test_row_numbers_as_ids(first):
    save(nodes=NODES.drop(columns="id"), edges=EDGES + first)
    assert_is_the_graph(read())
    save(edges=EDGES[1:-1] + first)
    with pytest.raises(InputError, match=r"id_column.*or to null"):
        read()
    assert read(id_column=None).ids().tolist() == ROWS.tolist()


def test_of_several_columns_that_could_be_the_id_the_name_decides():
    users = NODES.rename(columns={"id": "user_id"}).sample(frac=1, random_state=0).reset_index(drop=True)
    save(edges=EDGES)
    users.to_csv("graph/nodes.csv")
    assert read().ids().tolist() == users.user_id.tolist()
    users.rename(columns={"user_id": "user"}).to_csv("graph/nodes.csv")
    with pytest.raises(InputError, match=r"several columns .*id_column"):
        read()


@pytest.mark.parametrize(
    "names", [["from_pet", "to_pet", "from_vet", "to_vet"], ["caller", "callee", "start_hour", "end_hour"]]
)
def test_small_whole_numbers_are_not_taken_for_the_ends(names):
    save(nodes=NODES, edges=EDGES.assign(a=ROWS[3:] % 3, b=ROWS[3:] % 4).set_axis(names, axis=1))
    assert_is_the_graph(read())


def test_a_later_folder_has_the_files_and_the_id_of_training():
    people = NODES.rename(columns={"id": "person_id"})
    save(people=people, friends=EDGES.set_axis(["a", "b"], axis=1))
    predictor = magna_scale.fit("graph", overrides=QUICK)
    expected = predictor.predict().probabilities
    save(people=people.drop(columns="label").assign(id=ROWS[::-1]))
    np.testing.assert_array_equal(predictor.predict().probabilities, expected)


def test_labels_in_a_table_of_their_own():
    save(nodes=NODES[["id", "age"]], labels=NODES[["id", "label"]][::-1], edges=EDGES)
    assert_is_the_graph(read())


def test_durations_are_seconds_in_every_format():
    nodes = NODES.assign(age=pd.to_timedelta(NODES.age, "s"))
    assert_is_the_graph(GraphDataModule.from_data({"nodes": nodes, "edges": EDGES}).graph.store)
    save(nodes=nodes, edges=EDGES)
    assert_is_the_graph(read())
    nodes.to_parquet("graph/pets.parquet")
    assert_is_the_graph(read(nodes="pets.parquet"))


def test_json_lines_with_mixed_types_and_without_rows():
    save()
    NODES.assign(age=[str(age) if age > 25 else age for age in NODES.age]).to_json(
        "graph/nodes.jsonl", orient="records", lines=True
    )
    Path("graph/edges.jsonl").touch()
    assert read().features.tolist() == NODES[["age"]].values.tolist()


def test_lists_of_records_are_left_out():
    save(edges=EDGES)
    NODES.assign(orders=[[{"sku": "a", "count": row}] for row in range(40)]).to_parquet("graph/nodes.parquet")
    assert "Node columns left out: orders (lists of records)" in read().notes


def test_a_lone_flag_is_not_taken_for_the_split():
    save(nodes=NODES.assign(is_valid=ROWS % 5 > 0), edges=EDGES)
    assert kinds_of(read())["is_valid"] == "flag"
    save(nodes=NODES.assign(is_test=ROWS >= 30))
    with pytest.raises(InputError, match="may be the split or a feature"):
        read()
    assert read(split_column="is_test").splits["test"].tolist() == ROWS[30:].tolist()
    assert kinds_of(read(split_column=None))["is_test"] == "flag"


def test_gephis_type_is_a_direction_and_neo4js_a_relation():
    save(nodes=NODES, edges=EDGES.assign(Type="Undirected", Id=ROWS[3:], Weight=1))
    assert (read().direction, read().edge_type, read().edge_attr) == (None, None, None)
    save(edges=EDGES.assign(**{":TYPE": np.resize(["LIKES", "BITES"], 37)}))
    assert read().num_edge_types == 2


@pytest.mark.parametrize("by", ["id", "row", "row without a header"])
def test_a_table_of_features(by):
    save(nodes=NODES[["id", "label"]], edges=EDGES)
    features = NODES[["id", "age"]][::-1] if by == "id" else NODES[["age"]]
    features.to_csv("graph/features.csv", index=False, header=by != "row without a header")
    assert_is_the_graph(read())


def test_edges_without_a_table_of_nodes_or_with_some_labels():
    save(edges=EDGES)
    assert sorted(read().ids()) == ROWS.tolist()
    save(labels=NODES[["id", "label"]][:10])
    assert (read().num_nodes, (read().labels >= 0).sum()) == (40, 10)


def test_mask_columns_and_a_split_without_validation():
    save(nodes=NODES.assign(train_mask=ROWS < 20, val_mask=ROWS // 10 == 2, test_mask=ROWS >= 30), edges=EDGES)
    assert [nodes.tolist() for nodes in read().splits.values()] == [each.tolist() for each in np.split(ROWS, [20, 30])]
    assert_is_the_graph(read())
    for columns in ({"set": np.where(ROWS < 30, "Train", "Test")}, {"test_mask": ROWS >= 30}):
        save(nodes=NODES.assign(**columns))
        train, valid, test = read().splits.values()
        assert (sorted([*train, *valid]), test.tolist()) == (ROWS[:30].tolist(), ROWS[30:].tolist())
        assert 3 < len(valid) < 15


def test_tables_in_memory_train_and_are_scored_without_a_store():
    predictor = magna_scale.fit({"nodes": NODES, "edges": EDGES}, overrides=QUICK)
    expected, files = predictor.predict(), sorted(Path().rglob("*"))
    for graph in [
        (NODES.set_index("id"), EDGES),
        {"nodes": pl.from_pandas(NODES.drop(columns="label")), "edges": pa.Table.from_pandas(EDGES)},
        network(),
    ]:
        found = predictor.predict(graph)
        assert found.ids.tolist() == ROWS.tolist()
        np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=1e-6)
    assert sorted(Path().rglob("*")) == files
    splits = predictor.open_graph().store.splits
    assert {name: np.flatnonzero(expected.splits == name).tolist() for name in splits} == {
        name: nodes.tolist() for name, nodes in splits.items()
    }
    assert GraphDataModule.from_data(network(nx.Graph)).graph.store.direction is None


def typed(count, things=5):
    tables = {"user": NODES}
    for number in range(count):
        values = np.random.default_rng(number).random((things, 20))
        tables[f"t{number}"] = pd.DataFrame(values).add_prefix("f").rename_axis("id")
        tables[f"e{number}"] = pd.DataFrame({"source": ROWS[:things], "target": ROWS[:things]})
    edge_types = {f"e{number}": {"source_type": "user", "target_type": f"t{number}"} for number in range(count)}
    node_types = {name: {} for name in tables if name[0] != "e"}
    return tables, {"label_type": "user", "node_types": node_types, "edge_types": edge_types}


def test_the_store_and_a_batch_grow_with_the_types_and_not_with_their_square():
    tables, keys = typed(12, things=40)
    data = GraphDataModule.from_data(tables, tables=Tables(**keys))
    assert data.graph.store.features.size == 40 + 12 * 40 * 20
    x = data.to_data().x
    assert len(x.values()) == data.graph.store.features.size + len(x)
    scaler = data.graph.scaler
    np.testing.assert_allclose(scaler.nodes(x).to_dense(), scaler.nodes(x.to_dense()), atol=1e-6)


def test_a_type_may_be_empty_when_scoring():
    tables, keys = typed(1)
    predictor = magna_scale.fit(tables, overrides=QUICK | {f"data.tables.{key}": value for key, value in keys.items()})
    unlinked = tables | {"e0": tables["e0"][:0]}
    empty = unlinked | {"t0": tables["t0"][:0]}
    np.testing.assert_allclose(
        predictor.predict(empty).probabilities, predictor.predict(unlinked).probabilities, atol=1e-6
    )


def test_sparse_features_are_converted_within_the_budget(monkeypatch):
    monkeypatch.setattr("magna_scale.readers.datasets.LEAST_MEMORY", 0)
    matrix = sparse.random_array((10_000, 1000), density=0.1, format="csr", dtype=np.float32, rng=0)
    save(nodes=pd.DataFrame({"id": range(10_000), "label": np.arange(10_000) % 2}), edges=EDGES)
    read()  # for the imports
    sparse.save_npz("graph/features.npz", matrix, compressed=False)
    tracemalloc.start()
    GraphDataModule("graph", memory_gb=0.004).prepare_data()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.7 * (matrix.data.nbytes + matrix.indices.nbytes)
    assert (GraphDataModule("graph").graph.store.sparse.rows(np.arange(10_000)) != matrix).nnz == 0


@pytest.mark.parametrize(
    ("name", "label", "task", "kinds"),
    [
        ("bank", "is_fraud", None, {"opened": "date", "segment": "category", "income": "number"}),
        ("facebook", "page_type", None, {"facebook.json": "tokens"}),
        ("chameleon", "target", "regression", {"chameleon.json": "tokens"}),
        ("us_county", "income", "regression", {"birth": "number"}),
    ],
)
def test_published_graphs_need_only_their_label(name, label, task, kinds, real_data):
    store = GraphDataModule(real_data / name, task=task, tables=Tables(label_column=label)).graph.store
    assert kinds.items() <= kinds_of(store).items()
    assert not {"facebook_id", "page_name", "fips", "account_id"} & kinds_of(store).keys()
