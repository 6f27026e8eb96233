"""Tables that are easy to misread. Each gives the right values, or an error that names the cause."""

import json
import os
from pathlib import Path

import duckdb
import numpy as np
import pytest
from table_files import EDGES, NODES, read, scaled, write

from magna_scale import GraphDataModule, InputError
from magna_scale.readers.tables.files import by_number, numbered_in_sequence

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
    np.save("graph/features.npy", np.arange(12)[:, None] / 2)
    store = read()
    assert (store.features[:, 0] * 2).tolist() == store.ids().tolist()
    Path("graph/nodes/part.3.parquet").rename("graph/nodes/late.parquet")
    with pytest.raises(InputError, match="do not tell the order"):
        read()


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
    np.testing.assert_allclose(data.to_data().x[:, -1] - start, values - start, atol=step / 100)
    trained = scaled(data).x[data.graph.split("train").copy(), -1]
    assert trained.diff().min() > 0.1


@pytest.mark.parametrize(("kind", "first"), [("DOUBLE", 2**53), ("FLOAT", 2**24)])
def test_ids_that_a_float_has_rounded_are_refused(kind, first):
    for start in (first - 3, first):
        Path(write(nodes=f"id,label\n{start},a\n{start + 1},b\n{start + 2},a\n"), "edges.csv").unlink()
        parquet("graph/edges.parquet", f"SELECT {start + 1}::{kind} AS source, {start + 2}::{kind} AS target")
        if start < first:
            assert read().col.tolist() == [2, 1]
    with pytest.raises(InputError, match=r"'source' holds .* as a float"):
        read()


def test_a_mark_that_may_group_thousands_is_refused_until_a_key_settles_it():
    with_column(["1.234", "12.345", "987"], delimiter=";")
    with pytest.raises(InputError, match=r"'1\.234', whose mark may be a decimal one or group thousands"):
        read()
    for key, expected in [("decimal_comma", [1234, 12345, 987]), ("decimal_point", [1.234, 12.345, 987])]:
        store = read(**{key: True})
        assert store.features[:, 0].tolist() == pytest.approx(expected)


def test_one_slip_does_not_turn_thousands_into_fractions_in_silence():
    with_column(['"1,234"', '"12,345"', '"1,23"'])
    with pytest.raises(InputError, match=r"data\.tables\.decimal_point"):
        read()
    with pytest.raises(InputError, match="holds '1,23', which is not a number"):
        read(decimal_point=True, number_columns=["v"])


def test_a_title_with_a_quoted_line_break_takes_no_row():
    titled = {name: f'"Export\nof March"\n{text}' for name, text in [("nodes", NODES), ("edges", EDGES)]}
    assert read(write(**titled)).fingerprint == read(write("clean")).fingerprint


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


SPREAD = np.random.default_rng(0).permutation(40)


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
    assert read().col.tolist() == [1, 2, 0, 0]


def test_ids_that_were_rounded_before_they_became_text_are_noticed():
    ids = 2**25 + np.arange(60)
    nodes = "id,label\n" + "".join(f"{node},{node % 2}\n" for node in ids)
    write(nodes=nodes, edges=NO_EDGES + "".join(f"{end},{ids[0]}\n" for end in ids))
    assert read().num_nodes == 60
    write(nodes=nodes, edges=NO_EDGES + "".join(f"{end:.0f},{ids[0]}\n" for end in ids[:-2].astype(np.float32)))
    with pytest.raises(InputError, match="as if they were rounded"):
        read()
    write(nodes="id,label\n1.23456E+11,a\n1.23456E+11,b\n7,b\n", edges=NO_EDGES)
    with pytest.raises(InputError, match="which rounds long ids"):
        read(duplicate_ids="first")


@pytest.mark.parametrize("total", ["Total,,,15,7", "Everyone,,,15,1001.25", "id,label,split,age,score"])
def test_a_total_or_a_repeated_header_is_no_node_and_no_edge(total):
    store = read(write(nodes=f"{NODES}{total}\n", edges=f"{EDGES}source,target,type\nTotal,,\n"), unknown_nodes="add")
    assert store.fingerprint == read(write("clean")).fingerprint


def test_a_node_with_edges_may_be_named_total():
    assert "Total" in read(write(nodes=NODES + "Total,,,15,7\n", edges=EDGES + "7,Total,likes\n")).ids()


@pytest.mark.parametrize(
    ("file", "cause"), [("_delta_log/0.json", "Delta"), (".hoodie/0", "Hudi"), ("_temporary/0", "finished")]
)
def test_a_folder_whose_parts_are_not_the_table_is_refused(file, cause):
    Path(write(), "nodes", file).parent.mkdir(parents=True)
    Path("graph/nodes", file).touch()
    Path("graph/nodes.csv").rename("graph/nodes/0.csv")
    with pytest.raises(InputError, match=cause):
        read()


def test_stray_quotation_marks_in_a_tsv_swallow_no_rows():
    rows = 'id\tlabel\tnote\n1\ta\t"Big\n2\tb\tok\n3\ta\t12"\n4\tb\tok\n'
    with pytest.raises(InputError, match="opens a quotation"):
        read(write(nodes_tsv=rows, edges=NO_EDGES), ignore_columns=["note"])
    write(nodes_tsv=rows.replace("\n2\tb\tok\n3\ta\t", "\n"), edges=NO_EDGES)
    assert read(ignore_columns=["note"]).ids().tolist() == [1, 4]


def test_a_databases_booleans_and_gaps_are_understood():
    store = read(write(nodes="id,label,split,paid\n1,a,train,t\n2,b,NA,f\n3,b,\\N,t\n", edges=NO_EDGES))
    assert (store.features[:, 0].tolist(), store.splits["train"].tolist()) == ([1, 0, 1], [0])
