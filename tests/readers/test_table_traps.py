"""Tables that are easy to misread. Each gives the right values, a warning, or an error that names the cause."""

import json
import os
from pathlib import Path

import duckdb
import numpy as np
import pytest
from table_files import EDGES, NODES, read, warnings_of, write, write_rows

from magna_scale import GraphDataModule, InputError
from magna_scale.readers.tables.files import by_number, numbered_in_sequence
from magna_scale.readers.tables.table import Table

NO_EDGES = "source,target\n"


def parquet(path, query, options=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    duckdb.sql(f"COPY ({query}) TO '{path}' (FORMAT parquet {options})")


def with_column(values, name="v", delimiter=","):
    rows = [("id", "label", name), *((f"n{row}", "ab"[row % 2], value) for row, value in enumerate(values))]
    return write(nodes="".join(delimiter.join(map(str, row)) + "\n" for row in rows), edges=NO_EDGES)


def only_edges(text=NO_EDGES):
    Path(write(edges=text), "nodes.csv").unlink()


def test_rows_of_the_feature_file_follow_the_numbers_of_the_parts():
    only_edges()
    for part in range(12):
        parquet(f"graph/nodes/part.{part}.parquet", f"SELECT {part} AS id, {part % 2} AS label")
    by_name = read().ids().tolist()
    np.save("graph/features.npy", np.arange(12)[:, None] / 2)
    store = read()
    assert (store.features[:, 0] * 2).tolist() == store.ids().tolist()
    assert by_name[:4] == [0, 1, 10, 11]  # without that file the order, and so the fingerprint, is the released one
    Path("graph/nodes/part.3.parquet").rename("graph/nodes/late.parquet")
    assert "which their names leave in doubt" in warnings_of(read())


def test_a_linked_folder_of_parts_is_read():
    header, *rows = EDGES.splitlines(keepends=True)
    expected = read(write("whole")).fingerprint
    Path(write(), "edges.csv").unlink()
    for folder, own in [("graph/edges/a", rows[:2]), ("elsewhere", rows[2:])]:
        Path(folder).mkdir(parents=True)
        Path(folder, "part.csv").write_text("".join([header, *own]))
    Path("graph/edges/b").symlink_to("../../elsewhere")
    assert read().fingerprint == expected
    Path("elsewhere/loop").symlink_to("../graph/edges")
    with pytest.raises(InputError, match="the same folder, through a link"):
        read()


@pytest.mark.parametrize("name", ["edges.csv", "features.npy"])
def test_a_dangling_link_is_named(name):
    link = Path(write(), name)
    link.unlink(missing_ok=True)
    link.symlink_to("gone")
    with pytest.raises(InputError, match=f"{name} is a link to gone"):
        read()


@pytest.mark.parametrize("closed", ["graph", "graph/edges/b"])
def test_an_unreadable_folder_is_named(closed, monkeypatch):
    Path(write(), "edges/b").mkdir(parents=True)
    Path("graph/edges.csv").rename("graph/edges/a.csv")

    def refusing(list_folder):  # permissions do not hold root back
        def call(path):
            if Path(path).resolve() == Path(closed).resolve():
                raise PermissionError(13, "Permission denied", str(path))
            return list_folder(path)

        return call

    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    with pytest.raises(InputError, match=f"{closed} cannot be read .Permission denied"):
        read()


@pytest.mark.parametrize("form", ["column", "list", "file"])
@pytest.mark.parametrize(("start", "step"), [(1_700_000_000, 1), (20240101, 1), (52.52, 1e-6)])
def test_a_feature_far_from_zero_keeps_its_differences(form, start, step):
    values = start + step * np.arange(12)
    with_column({"column": values, "list": [f"[{value}]" for value in values], "file": [0] * 12}[form])
    if form == "file":
        np.save("graph/features.npy", values[:, None])
    data = GraphDataModule("graph")
    trained = values[data.graph.split("train")]
    np.testing.assert_allclose(data.to_data().x[:, -1], (values - trained.mean()) / trained.std(), atol=1e-4)


@pytest.mark.parametrize(("kind", "first"), [("DOUBLE", 2**53), ("FLOAT", 2**24)])
def test_ids_that_a_float_has_rounded_are_refused(kind, first):
    for start in (first - 3, first):
        Path(write(nodes=f"id,label\n{start},a\n{start + 1},b\n{start + 2},a\n"), "edges.csv").unlink()
        parquet("graph/edges.parquet", f"SELECT {start + 1}::{kind} AS source, {start + 2}::{kind} AS target")
        if start < first:
            assert read().col.tolist() == [2, 1]
    with pytest.raises(InputError, match=r"'source' holds .* as a float"):
        read()


def test_a_mark_that_may_group_thousands_is_pointed_out_until_a_key_settles_it():
    with_column(["1.234", "12.345", "987"], delimiter=";")
    assert "'1.234' in column 'v' is read as a fraction" in warnings_of(read())
    for key, expected in [("decimal_comma", [1234, 12345, 987]), ("decimal_point", [1.234, 12.345, 987])]:
        store = read(**{key: True})
        assert store.features[:, 0].tolist() == pytest.approx(expected)
        assert "fraction" not in warnings_of(store)


def test_one_slip_does_not_turn_thousands_into_fractions_in_silence():
    with_column(['"1,234"', '"12,345"', '"1,23"'])
    assert "data.tables.decimal_point" in warnings_of(read())
    with pytest.raises(InputError, match="holds '1,23' for node 'n2'"):
        read(decimal_point=True)


def test_a_title_with_a_quoted_line_break_takes_no_row():
    titled = {name: f'"Export\nof March"\n{text}' for name, text in [("nodes", NODES), ("edges", EDGES)]}
    assert read(write(**titled)).fingerprint == read(write("clean")).fingerprint


@pytest.mark.parametrize(
    ("nodes", "settings", "warning"),
    [
        (NODES.replace("dog", '"[""a"", ""b""]"'), {}, "looks like a list of labels"),
        (NODES.replace("x,,", "x,cat;dog,"), {}, "looks like a list of labels"),
        (NODES.replace("dog", "3.7"), {}, "3.7 looks like a measurement"),
        (NODES + "Total,,,15,7\n", {}, "the row 'Total' of nodes.csv counts as a node"),
        (NODES + "Everyone,,,15,1001.25\n", {}, "the row 'Everyone' of nodes.csv counts as a node"),
        (NODES.replace("age", "account_id"), {}, "column 'account_id' has another whole number for each node"),
        (NODES.replace("x,,", "x,-1,") + "y,NA,,1,1\n", {"unlabelled": ["NA"]}, "-1 counts as a class"),
        (NODES.replace("1000", "1e30"), {}, "column 'score' holds 1e+30 for node 'é北'"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) and "\n" not in value else "",
)
def test_what_is_probably_not_meant_gets_a_warning(nodes, settings, warning):
    assert warning in warnings_of(read(write(nodes=nodes), **settings))


def test_an_index_that_pandas_saved_as_a_range_gives_the_ids():
    only_edges("source,target\n10,14\n")
    note = json.dumps({"index_columns": [{"kind": "range", "name": "id", "start": 10, "stop": 16, "step": 2}]})
    parquet("graph/nodes.parquet", "SELECT range % 2 AS label FROM range(3)", f", KV_METADATA {{pandas: '{note}'}}")
    store = read()
    assert (store.ids().tolist(), store.col.tolist()) == ([10, 12, 14], [2, 0])


@pytest.mark.parametrize("gap", ["", "[]"])
def test_a_list_column_may_begin_with_many_gaps(gap):
    store = read(with_column([gap] * 1100 + ['"[1, 2]"']), fill_gaps="zero")
    assert store.features[-2:].tolist() == [[0, 0], [1, 2]]


def test_many_parts_and_columns_make_few_and_short_queries(monkeypatch):
    """DuckDB's planning grows faster than a query's length."""
    queries = []
    for name in ("rows", "stream"):
        ask = getattr(Table, name)
        monkeypatch.setattr(
            Table, name, lambda self, sql, *a, ask=ask, **k: queries.append(sql) or ask(self, sql, *a, **k)
        )
    only_edges()
    columns = ", ".join(f"{column}.5 AS f{column}" for column in range(100))
    for part in range(10):
        parquet(f"graph/nodes/{part}.parquet", f"SELECT {part} AS id, {part % 2} AS label, {columns}")
    assert read().features.shape == (10, 100)
    rows = [["id", "label", *range(100)], *([node, node, *[0.5] * 100] for node in range(2))]
    wide = write("wide", nodes="\n".join(",".join(map(str, row)) for row in rows), edges=NO_EDGES)
    assert read(wide).features.shape == (2, 100)
    assert len(queries) < 60
    assert max(query.count("CASE") for query in queries) < 20


SPREAD = np.random.default_rng(0).permutation(40)


@pytest.mark.parametrize(
    ("name", "values", "doubted"),
    [
        ("customerId", [3, 9, "", 4], True),
        ("ref", 500 + SPREAD, True),
        ("ref", 10**12 + 7 * SPREAD, True),
        ("ref", 100_000 + 997 * SPREAD, True),
        ("steps", 3 + 997 * SPREAD, False),
        ("income", 20_000 + 997 * SPREAD, False),
        ("seen", 1_700_000_000 + 997 * SPREAD, False),
    ],
)
def test_a_column_of_unique_numbers_is_doubted_only_if_it_looks_like_ids(name, values, doubted):
    assert ("like an id" in warnings_of(read(with_column(values, name), fill_gaps="zero"))) == doubted


@pytest.mark.parametrize(
    ("labels", "warning"),
    [
        (["(0, 10]", "(10, 20]"], None),
        (["Health", "Health, Safety and Environment"], None),
        (["a", "b", "a, b"], "a list of labels"),
        (["a|b", "b|c"], "a list of labels"),
        (["a", 'c("a", "b")'], "a list of labels"),
        (["[0, 1]", "[1, 2]"], "a list of labels"),
        (["a", "b", "#VALUE!"], "counts as a class"),
        (["a", "b", "-1,0"], "counts as a class"),
    ],
)
def test_labels_are_doubted_by_their_form(labels, warning):
    rows = [{"id": number, "label": label, "split": "train"} for number, label in enumerate(labels)]
    write_rows(Path(write(edges=NO_EDGES), "nodes.csv"), rows)
    assert warning in warnings_of(read()) if warning else not warnings_of(read())


@pytest.mark.parametrize(
    ("file", "warning"),
    [("nodes/_delta_log/0.json", "is a Delta table"), ("nodes/_temporary/0", "finished"), ("features.npz", "not read")],
)
def test_files_that_cast_doubt_on_a_table_are_pointed_out(file, warning):
    Path(write(), file).parent.mkdir(parents=True, exist_ok=True)
    Path("graph", file).touch()
    Path("graph/nodes").mkdir(exist_ok=True)
    Path("graph/nodes.csv").rename("graph/nodes/0.csv")
    assert warning in warnings_of(read())


def test_padded_names_keep_their_order_and_two_counters_leave_it_in_doubt():
    padded = [Path(f"{number:02x}.csv") for number in range(20)]
    assert by_number(padded) == padded
    assert numbered_in_sequence([Path(f"part-{number}-c000.csv") for number in range(3)])
    assert not numbered_in_sequence([Path("01-2025.csv"), Path("12-2024.csv")])


def test_a_large_feature_that_float32_holds_well_is_stored_as_it_is():
    values = 10**9 + 100_003 * SPREAD
    assert read(with_column(values)).features[:, 0].tolist() == values.astype(np.float32).tolist()


@pytest.mark.parametrize("end", ["100000.0", "100000.00", "1e+05", "1.000000000000000000e+05"])
def test_an_edge_end_that_is_written_as_a_float_reaches_its_node(end):
    write(nodes="id,label\n7,a\n100000,b\n8,a\n", edges=f"source,target\n7,{end}\n7,8\n")
    assert read(unknown_nodes="drop").col.tolist() == [1, 2, 0, 0]
    write(nodes=f"id,label\n7,a\n{end},b\n8,a\n", edges="source,target\n7,100000\n7,8\n")
    with pytest.raises(InputError, match="holds 100000, which the nodes table writes as"):
        read(unknown_nodes="drop")


def test_ids_that_were_rounded_before_they_became_text_are_noticed():
    ids = 2**25 + np.arange(60)
    nodes = "id,label\n" + "".join(f"{node},{node % 2}\n" for node in ids)
    for ends in (ids, ids[:-2].astype(np.float32).astype(int)):
        write(nodes=nodes, edges=NO_EDGES + "".join(f"{end},{ids[0]}\n" for end in ends))
        assert ("as if they were rounded" in warnings_of(read())) == (ends is not ids)
    write(nodes="id,label\n1.23456E+11,a\n1.23456E+11,b\n7,b\n", edges=NO_EDGES)
    with pytest.raises(InputError, match="a long id that was rounded"):
        read(duplicate_ids="first")


def test_a_header_among_the_edges_is_not_added_as_a_node_in_silence():
    write(edges=EDGES + "source,target,type\n")
    assert "is added as a node" in warnings_of(read(unknown_nodes="add", fill_gaps="zero"))


def test_many_slips_among_quoted_thousands_are_pointed_out():
    assert "data.tables.decimal_point" in warnings_of(read(with_column(['"1,234"'] * 20 + ['"1,23"'] * 5)))


def test_stray_quotation_marks_in_a_tsv_swallow_no_rows():
    rows = 'id\tlabel\tnote\n1\ta\t"Big\n2\tb\tok\n3\ta\t12"\n4\tb\tok\n'
    with pytest.raises(InputError, match="opens a quotation"):
        read(write(nodes_tsv=rows, edges=NO_EDGES), ignore_columns=["note"])
    write(nodes_tsv=rows.replace("\n2\tb\tok\n3\ta\t", "\n"), edges=NO_EDGES)
    assert read(ignore_columns=["note"]).ids().tolist() == [1, 4]


def test_a_databases_booleans_and_gaps_are_understood():
    store = read(write(nodes="id,label,split,paid\n1,a,train,t\n2,b,NA,f\n3,b,\\N,t\n", edges=NO_EDGES))
    assert (store.features[:, 0].tolist(), store.splits["train"].tolist()) == ([1, 0, 1], [0])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("node,label,state\n1,a,ID\n2,b,WA\n", "has no header with a column 'id'"),
        ('id,label\n1,"a \\"b\\" c"\n2,b\n', "Write a quotation mark within a cell as"),
    ],
)
def test_a_refusal_names_the_real_cause(nodes, message):
    with pytest.raises(InputError, match=message):
        read(write(nodes=nodes, edges=NO_EDGES))
