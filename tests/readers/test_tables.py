"""Reading a user's tables."""

import csv
import gzip
import hashlib
import io
from pathlib import Path

import duckdb
import numpy as np
import pytest
import torch
from commands import run
from table_files import EDGES, NODES, read, write, write_rows
from torch_geometric.data import Data

from magna_scale import ClusterSampler, FullGraphSampler, GraphDataModule, NeighborSampler


def edges_of(store):
    ids, targets = store.ids(), np.repeat(np.arange(store.num_nodes), np.diff(store.rowptr))
    types = [store.schema["edge_types"][""]["relations"][number] for number in store.edge_type]
    return set(zip(ids[store.col], ids[targets], types, store.direction, strict=True))


def assert_is_the_clean_graph(store):
    assert store.ids().tolist() == ["007", "7", "é北", 'a,"b', "x"]
    assert (store.classes, store.labels.tolist()) == (["cat", "dog"], [0, 1, 0, 1, -1])
    assert store.features.tolist() == [[1, 0.5], [2, -1.25], [3, 1000], [4, 0], [5, 2]]
    assert [nodes.tolist() for nodes in store.splits.values()] == [[0, 1], [2], [3]]
    listed = [("007", "7", "likes"), ("007", "7", "hates"), ("7", "é北", "likes"), ("x", 'a,"b', "likes")]
    assert edges_of(store) == {edge for a, b, kind in listed for edge in [(a, b, kind, 0), (b, a, kind, 1)]}


def rewritten(text, change=lambda row: row, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(map(change, csv.reader(text.splitlines())))
    return out.getvalue()


SAVED = {
    "clean": lambda text: text,
    "semicolons": lambda text: rewritten(text, delimiter=";"),
    "decimal commas": lambda text: rewritten(text, delimiter=";").replace(".", ","),
    "tabs": lambda text: rewritten(text, delimiter="\t"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2),
    "a line of spaces": lambda text: text.replace("\n", "\n  \n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "all quoted": lambda text: "\ufeff" + rewritten(text, quoting=csv.QUOTE_ALL),
    "header's case": lambda text: text.split("\n")[0].upper().replace(",", " , ") + text[text.index("\n") :],
    "split names": lambda text: text.replace("train", " Train").replace("val", "VALIDATION "),
    "spaces": lambda text: rewritten(text, lambda row: [f" {cell} " for cell in row]),
    "blank rows": lambda text: text.replace("\n", "\n\n" + "," * text.split("\n")[0].count(",") + "\n"),
    "title": lambda text: "Export of the shop, March\n\n" + text,
    "title and CRLF": lambda text: ("\ufeffsep=,\n\n" + text + "\n").replace("\n", "\r\n"),
    "no last newline": str.rstrip,
    "empty columns": lambda text: text.replace("\n", ",,\n"),
    "pandas' index": lambda text: rewritten(text, lambda row: ["" if row[0] in ("id", "source") else "9", *row]),
}


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them(way):
    assert_is_the_clean_graph(read(write(nodes=SAVED[way](NODES), edges=SAVED[way](EDGES))))


def test_a_fault_beside_mixed_line_ends_is_named_in_the_users_file():
    with pytest.raises(ValueError, match=r"graph/edges.csv cannot be read.*7,x,likes,twice"):
        read(write(edges=SAVED["mixed line ends"](EDGES) + "7,x,likes,twice\n"))


def test_two_spellings_of_a_name_are_one_unless_case_is_to_matter():
    write(nodes=NODES + "y,Cat,train,1,1\n", edges=EDGES + "7,y,LIKES\n")
    assert (read().classes, read().num_edge_types) == (["cat", "dog"], 2)
    assert (read(match_case=True).classes, read(match_case=True).num_edge_types) == (["Cat", "cat", "dog"], 3)
    with pytest.raises(ValueError, match="letter case or Unicode form"):
        read(write("decomposed", edges=EDGES.replace("é", "e\u0301")))


def test_whole_numbers_that_pandas_saved_beside_a_gap():
    nodes, edges = "id,label,zone\n1,0.0,3.0\n2,1.0,\n3,,4\n4,-1.0,3.0\n", "source,target,type\n1.0,2,5.0\n3.0,4,\n"
    for no_label in (-1, -1.0, "-1.0"):
        store = read(write(nodes=nodes, edges=edges), category_columns=["zone"], unlabelled=[no_label])
        assert (store.classes, store.labels.tolist()) == ([0, 1], [0, 1, -1, -1])
        assert store.schema["features"][0]["categories"] == ["3", "4", ""]
        assert {(1, 2, "5", 0), (3, 4, "", 0)} < edges_of(store)
    versions = read(write(nodes="id,label\n1.0,2.0\n1.1,2.1\n", edges="source,target,type\n1.0,1.1,a\n"))
    assert versions.classes == ["2.0", "2.1"]
    assert ("1.0", "1.1", "a", 0) in edges_of(versions)


def test_arrays_as_pandas_saves_them():
    store = read(write(nodes='id,label,v\n1,a,[ 1.  -2.5]\n2,b,"[3e+01\n 4]"\n', edges="source,target\n"))
    assert store.features.tolist() == [[1, -2.5], [30, 4]]


def test_not_every_edge_is_dropped():
    with pytest.raises(ValueError, match=r"names 'u7'.* every edge"):
        read(write(edges="source,target\nu7,ux\n"), unknown_nodes="drop")


def test_gzip_in_a_folder_with_an_awkward_name():
    tsv = gzip.compress(SAVED["tabs"](NODES).encode())
    write("year=2020/it's x")
    folder = write("year=2020/it's [x]*", nodes_tsv_gz=tsv, edges_csv_gz=gzip.compress(EDGES.encode()))
    assert_is_the_clean_graph(read(folder))


def test_parquet_and_sparks_parts():
    write("text")
    Path("graph/nodes").mkdir(parents=True)
    header, *rows = NODES.splitlines(keepends=True)
    Path("graph/nodes/part-0.csv").write_text(header + "".join(rows[:2]))
    Path("graph/nodes/part-1.csv").write_text(rewritten(header + "".join(rows[2:]), lambda row: row[::-1]))
    for name in ("part-2.csv", "_SUCCESS", ".part-0.csv.crc"):
        Path("graph/nodes", name).touch()
    duckdb.sql(
        "COPY (FROM read_csv('text/edges.csv', all_varchar=true)) TO 'graph/edges' (FORMAT parquet, PARTITION_BY type)"
    )
    assert_is_the_clean_graph(read())


def test_typed_parquet_with_a_list_column():
    Path("graph").mkdir()
    nodes = "(10, 2.0::DOUBLE, [1.5, 2], true), (9, 10, [3, 4], false), (8, 'nan'::DOUBLE, [5, 6], true)"
    duckdb.sql(f"COPY (FROM (VALUES {nodes}) t(id, label, vector, flag)) TO 'graph/nodes.parquet'")
    store = read(write(nodes_unused="", edges="source,target\n10,9\n"))
    assert (store.ids().tolist(), store.classes, store.labels.tolist()) == ([10, 9, 8], [2, 10], [0, 1, -1])
    assert store.features.tolist() == [[1.5, 2, 1], [3, 4, 0], [5, 6, 1]]


def test_other_names_categories_lists_and_a_feature_file():
    nodes = 'User ID,"kind\'; --",name,land,"v ""1""",paid\nu,a,Ann,NO,"[1, 2]",TRUE\nv,b,Bo,,"[3,4]",false\n'
    write(nodes=nodes, edges="from,to,weight\nu,v,3\n")
    np.save("graph/features.npy", np.array([[7], [8]]))
    names = {"id_column": "user_id", "label_column": "kind'; --", "source_column": "from", "target_column": "to"}
    store = read(**names, ignore_columns=["Name"], category_columns=["land"], valid_share=0, test_share=0)
    assert store.features.tolist() == [[0, 1, 1, 2, 1, 7], [1, 0, 3, 4, 0, 8]]
    assert {"Node columns left out: name (ignored)", "Edge columns left out: weight (constant)"} <= set(store.notes)


@pytest.mark.parametrize(
    ("tables", "message", "setting", "check"),
    [
        (
            {"nodes": NODES + "7,cat,test,9,9\n"},
            r"nodes.csv: column 'id' repeats .* '7'.*duplicate_ids to first",
            {"duplicate_ids": "first"},
            lambda store: store.features[:, 0].tolist() == [1, 2, 3, 4, 5],
        ),
        (
            {"edges": EDGES + "7,07,likes\n"},
            r"edges.csv: column 'target' names '07'.*unknown_nodes to drop or add",
            {"unknown_nodes": "drop"},
            lambda store: len(store.col) == 8 and "Edges left out, as they name unknown nodes: 1" in store.notes,
        ),
        (
            {"edges": EDGES + "07,7,likes\n"},
            "column 'source' names '07'",
            {"unknown_nodes": "add", "fill_gaps": "zero"},
            lambda store: ("07", "7", "likes", 0) in edges_of(store) and store.features[5].tolist() == [0, 0],
        ),
        (
            {"nodes": NODES.replace(",3,", ",old,")},
            r"nodes.csv: column 'age' holds 'old', which is not a number.*category_columns or .*ignore_columns",
            {"ignore_columns": ["age"]},
            lambda store: store.num_features == 1,
        ),
        (
            {"nodes": NODES.replace("x,,", "x,None,")},
            "column 'label' holds 'None'.*unlabelled",
            {"unlabelled": ["None"]},
            lambda store: store.labels.tolist() == [0, 1, 0, 1, -1],
        ),
        (
            {"nodes": 'id,label,size\n007,a,"1,250"\n7,b,3\n', "edges": "source,target\n"},
            "holds '1,250'.*decimal_comma",
            {"decimal_comma": True},
            lambda store: store.features.tolist() == [[1.25], [3]],
        ),
    ],
)
def test_a_doubt_is_refused_with_the_setting_that_accepts_it(tables, message, setting, check):
    write(**tables)
    with pytest.raises(ValueError, match=message):
        read()
    assert check(read(**setting))


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"nodes": "key,label\nu,a\nv,b\n"}, "no column 'id'.*id_column to one of: key, label"),
        ({"nodes": NODES.replace("label", "y")}, "no column 'label'.*label_column to one of: id, y"),
        ({"nodes": NODES.replace("score", "Age")}, "two columns named 'Age'"),
        ({"nodes": NODES.replace("test", "later")}, "column 'split' holds 'later'"),
        ({"nodes": NODES.replace("x,,", ",,")}, "column 'id' is empty in row 5"),
        ({"nodes": NODES.replace("dog", "cat")}, "holds only 'cat'"),
        ({"nodes": NODES.replace("1000", '"0,5"')}, "both '0.5' and '0,5'"),
        ({"nodes": NODES + "y,cat\n"}, "nodes.csv cannot be read.*Line: 7"),
        ({"nodes": NODES.encode("utf-16")}, "nodes.csv is not UTF-8"),
        ({"edges": (EDGES + "7,x,likes\n" * 9000).encode() + b"7,x,caf\xe9\n"}, "edges.csv .*UTF-8"),
        (
            {"nodes": 'id,label,v\n007,a,"[1.5,2]"\n7,b,[3]\n', "edges": "source,target\n"},
            r"'\[3\]', which is not a list of 2",
        ),
        ({"nodes": "id,label\n"}, "has no rows"),
        (
            {"nodes": "id,label\n" + "".join(f"{n},{n}.5\n" for n in range(1001)), "edges": "source,target\n"},
            "over 1,000 different",
        ),
        ({"edges": EDGES + "7,,likes\n"}, "column 'target' is empty"),
        ({"edges": ""}, "edges.csv is empty"),
        ({"edges_doc": "x"}, "holds no edges table"),
        ({"edges_xlsx": EDGES}, "edges.xlsx cannot be read"),
        ({"edges": EDGES, "edges_tsv": EDGES}, "keep one edges table"),
        ({"edges_parquet": EDGES}, "edges.parquet cannot be read"),
        ({"edges_csv_gz": gzip.compress(EDGES.encode())[:-12]}, "edges.csv.gz cannot be read"),
        (
            {"edges_csv_gz": gzip.compress((EDGES + "7,x,likes\n" * 10**6).encode())[:-2000]},
            "edges.csv.gz cannot be read",
        ),
        ({"features_npy": "1,2"}, "features.npy cannot be read"),
    ],
)
def test_a_fault_is_named(tables, message):
    with pytest.raises(ValueError, match=message) as error:
        read(write(**tables))
    assert "\n" not in str(error.value)
    assert list(Path("stores").glob("*")) == []


def test_a_feature_file_of_another_length_is_refused():
    np.save(Path(write(), "features.npy"), np.zeros((4, 3)))
    with pytest.raises(ValueError, match=r"has 4 rows.* 5 rows"):
        read()


def test_no_node_changes_sides_when_the_graph_grows():
    def sides(count, step=1, **options):
        nodes = "id,label\n" + "".join(f"u{node},{node % 3}\n" for node in range(count)[::step])
        store = read(write(nodes=nodes, edges="source,target\nu0,u1\n"), **options)
        return {name: split for split, members in store.splits.items() for name in store.ids()[members]}

    small, large = sides(500), sides(3000, step=-1)
    assert small.items() < large.items()
    assert small != sides(500, split_seed=1)
    for name, side in large.items():  # as docs/reference/formats.md defines it
        draw = int(hashlib.sha256(f"0:{name}".encode()).hexdigest()[:8], 16) / 2**32
        assert side == ("test" if draw < 0.2 else "valid" if draw < 0.4 else "train")


def test_a_changed_file_gives_a_new_store_and_leaves_the_old():
    first = read(write())
    assert read().path == first.path
    Path("graph/nodes.csv").write_text(NODES.replace("1000", "2000"))
    assert read().features[2, 1] == 2000
    assert_is_the_clean_graph(first)


def test_prepare_prints_what_it_understood(capsys):
    run(f"prepare --data.dataset {write()}")
    printed = capsys.readouterr().out
    for fact in ["5 nodes (2 train, 1 valid, 1 test), 8 directed", "cat (2), dog (2)", "age, score", "hates, likes"]:
        assert fact in printed


@pytest.mark.parametrize("sampler", [FullGraphSampler(), NeighborSampler([-1], 1), ClusterSampler(2, 1)], ids=repr)
def test_a_batch_keeps_every_type_between_two_nodes(sampler):
    """Also where one is a hub, and where a node has more edges than the batch has nodes."""
    nodes = [{"id": node, "label": node % 2, "split": "train" if node < 9 else ""} for node in range(600)]
    edges = [{"source": node, "target": 599, "type": kind} for node in range(599) for kind in "abcde"[node % 3 :]]
    write_rows("graph/nodes.csv", nodes)
    write_rows("graph/edges.csv", edges)
    data = GraphDataModule("graph", sampler=sampler, direction_as_relation=True)
    listed = [(edge["source"], 599, 3 * "abcde".index(edge["type"])) for edge in edges]
    expected = listed + [(target, source, relation + 1) for source, target, relation in listed]
    assert data.num_relations == 15
    for batch in data.train_dataloader():
        members = set(batch.n_id.tolist())
        found = zip(*batch.n_id[batch.edge_index].tolist(), batch.edge_type.tolist(), strict=True)
        assert sorted(found) == sorted(edge for edge in expected if {*edge[:2]} <= members)


def test_cora_as_tables_or_as_data_gives_the_planetoid_readers_store(real_data):
    planetoid = GraphDataModule("cora", root=real_data / "planetoid")
    data, store = planetoid.to_data(), planetoid.graph.store
    sides = {node: split for split, nodes in store.splits.items() for node in nodes.tolist()}
    nodes = [
        {"id": f"paper {node}", "label": label, "split": sides.get(node), **{f"w{i}": x for i, x in enumerate(row)}}
        for node, (label, row) in enumerate(zip(data.y.tolist(), data.x.int().tolist(), strict=True))
    ]
    shuffled = data.edge_index.T[torch.randperm(data.num_edges)].tolist()
    write_rows("tables/nodes.csv", nodes)
    write_rows("tables/edges.csv", [{"source": f"paper {a}", "target": f"paper {b}"} for a, b in shuffled if a < b])
    for name, members in zip(["train_mask", "val_mask", "test_mask"], store.splits.values(), strict=True):
        data[name] = torch.isin(torch.arange(data.num_nodes), torch.tensor(members))
    for ours in (read("tables", directed=False), GraphDataModule.from_data(data).graph.store):
        assert ours.fingerprint == store.fingerprint
        for file in store.path.glob("*.npy"):
            assert (ours.path / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"edge_index": None}, "with an edge_index"),
        ({"x": np.zeros((3, 2))}, "x is a ndarray; pass a tensor"),
        ({"y": torch.zeros(3)}, "highest class in y is 0"),
        ({"y": torch.tensor([0.5, 1, 0])}, "fractions"),
        ({"x": torch.zeros(2, 2)}, r"x has shape \[2, 2\]"),
        ({"x": torch.full((3, 2), torch.nan)}, "x: the feature in row 1, column 1 is NaN"),
        ({"edge_index": torch.tensor([[0], [3]])}, "names node 3"),
        ({"edge_type": torch.tensor([0, 1])}, "one type for each edge"),
        ({"train_mask": torch.ones(3, 10, dtype=torch.bool)}, "one column of several splits"),
    ],
)
def test_a_faulty_data_object_is_refused(fields, message):
    sound = {"x": torch.zeros(3, 2), "y": torch.tensor([0, 1, -1]), "edge_index": torch.tensor([[0], [1]])}
    with pytest.raises(ValueError, match=message):
        GraphDataModule.from_data(Data(**sound | fields))
