"""Dates as features and as a split, and training without the later nodes."""

from datetime import UTC, datetime
from types import SimpleNamespace

import duckdb
import numpy as np
import pyarrow as pa
import pytest
import torch
from commands import QUIET, SMALL, read_json, run
from table_files import read, write, write_rows

from magna_scale import ClusterSampler, FullGraphSampler, GraphDataModule, InputError, NeighborSampler, Tables
from magna_scale.columns.cells import Cells, Conventions
from magna_scale.columns.dates import date_format, parse_dates

DAY, EVENING = (datetime(2024, 3, 5, *time, tzinfo=UTC).timestamp() for time in [(), (18, 30)])


def parse(texts, day_first):
    cells = Cells("on", pa.chunked_array([list(texts)]), "nodes", Conventions([], day_first=day_first))
    return parse_dates(cells.values.combine_chunks(), date_format(cells))


def test_the_spellings_that_people_use():
    days = [
        "2024-03-05",
        "2024/3/5",
        "2024.03.05",
        "2024年3月5日",
        "20240305",
        "20240305.0",
        "45356",
        "5.3.2024",
        "05/03/24",
    ]
    days += ["05-03-2024", "5 March 2024", "Mar 5, 2024", "March 5th, 2024", "05-Mar-24", "Tuesday, 5 March 2024"]
    evenings = ["2024-03-05 18:30", "2024-03-05T20:30:00+02:00", "2024-03-05T18:30:00.000Z", "2024-03-05 18:30:00 UTC"]
    evenings += ["5/3/2024 6:30 PM", "05.03.2024, 18:30", "Tue, 05 Mar 2024 18:30:00 GMT", f"{EVENING:.0f}"]
    evenings += [f"{EVENING:.0f}000", "20240305183000"]
    days += ["05MAR2024", "5-Mar-2024", "2024030500", f"{DAY:.0f}000000", f"{DAY:.0f}000000000"]
    evenings += ["202403051830", "20240305T183000Z", "2024-03-05 20:30:00 UTC+02:00", "5.3.2024 20:30 GMT+2"]
    evenings += ["Tue Mar 05 2024 19:30:00 GMT+0100 (Central European Standard Time)"]
    evenings += ["2024-03-05 13:30:00 EST", "Tue Mar  5 19:30:00 CET 2024", "5/3/2024 10:30 AM PST"]
    evenings += ["2024-03-05 19:30:00.000 +0100 CET"]
    expected = dict.fromkeys(days, DAY) | dict.fromkeys(evenings, EVENING)
    assert {text: parse(np.array([text], object), True)[0] for text in expected} == expected
    written = {text: seconds for text, seconds in expected.items() if not text.replace(".0", "").isdecimal()}
    assert dict(zip(written, parse(written, True), strict=True)) == written
    assert np.isnan(parse(np.array(["", "NaT", "NULL"], object), True)).all()
    wrong = ["2024-13-01", "2024/13/01", "31/02/2024", "03/15/2024", "24-03-05", "March 5", "12", "soon", "18:30"]
    wrong += ["5 March 2024 CET", "2024-03-05 13:30 EST+1"]
    assert np.isinf(parse(np.array(wrong, object), True)).all()
    months, spelled = (parse(np.array(each, object), None) for each in (["201105", "202403"], ["2011-05", "2024-03"]))
    assert months.tolist() == spelled.tolist() == [1304208000, 1709251200]
    with pytest.raises(InputError, match="may be a month or a day"):
        parse(["200101", "200201"], None)
    assert parse(["-631152000", "86400", "946684800"], None).tolist() == [-631152000, 86400, 946684800]
    assert parse(np.array(["9999-12-31", "1650"], object), None).tolist() == [253402214400, -10098172800]


def dated(*cells, **options):
    rows = "".join(f"{node},{'ab'[node % 2]},{cell}\n" for node, cell in enumerate(cells))
    return read(write(nodes=f"id,label,on\n{rows}", edges="source,target\n0,1\n"), date_columns=["on"], **options)


def test_the_column_tells_whether_the_day_comes_first():
    clean = dated("2024-03-05", "2024-03-25").features
    for store in [dated("05/03/2024", "25/03/2024"), dated("03/05/2024", "03/25/2024")]:
        np.testing.assert_array_equal(store.features, clean)
    np.testing.assert_array_equal(dated("05/03/2024", "01/01/2024", day_first=True).features[0, 1:], clean[0, 1:])
    assert (
        parse(["05-Mar-50", "05-Mar-75", "05-Mar-05"], None).tolist()
        == parse(["1950-03-05", "1975-03-05", "2005-03-05"], None).tolist()
    )
    for cells, message in [
        (["05/03/2024", "01/01/2024"], "'05/03/2024', and no date shows.*day_first"),
        (["25/03/2024", "03/25/2024"], "day first in '25/03/2024', and the month in '03/25/2024'"),
        (["2024-03-05", "yesterday"], "'yesterday', which is not a date"),
        (["2024-03-05", "2024-03-05 12:30 CST"], "12:30 CST.*zone as an offset"),
        ([f"25/3/{year:02}" for year in range(0, 100, 10)], "leave the century in doubt"),
    ]:
        with pytest.raises(InputError, match=message):
            dated(*cells)


def test_features_repeat_with_the_year_the_week_and_the_day():
    start, week_later, year_later = dated("2022-01-03", "2022-01-10", "2023-01-03").features
    assert year_later[0] - start[0] == pytest.approx(1, abs=0.01)
    assert (start == week_later).tolist() == [False, False, True, True, False, True, True]
    assert (start == year_later).tolist() == [False, True, False, True, True, False, True]


def write_history(folder, count):
    """Every tenth node has no label."""
    days = np.datetime64("2020-01-01") + np.arange(count) // 2
    nodes = [
        {"id": n, "label": "ab"[n % 2] * (n % 10 > 0), "x": n % 3, "tags": f"t{n % 7}", "on": days[n]}
        for n in range(count)
    ]
    write_rows(f"{folder}/nodes.csv", nodes[::-1])
    write_rows(
        f"{folder}/edges.csv", [{"source": n, "target": n - k, "type": k} for n in range(3, count) for k in (1, 3)]
    )


def test_a_split_by_date_keeps_its_dates_when_the_graph_grows():
    write_history("graph", 100), write_history("grown", 120)
    store = read(split_by_date="on", token_columns=["tags"])
    ends = [(store.ids()[nodes].min(), store.ids()[nodes].max()) for nodes in store.splits.values()]
    assert (ends, store.num_dense) == ([(1, 59), (61, 79), (81, 99)], 1)
    store = read(split_by_date="on", token_columns=["tags"], split_dates=["2020-01-06", "2020-01-11"])
    assert [len(nodes) for nodes in store.splits.values()] == [9, 9, 72]
    flags = "--data.tables.split_by_date on --data.tables.token_columns [tags]"
    run(f"fit {SMALL} --data.dataset graph {flags} --trainer.max_epochs 1 --trainer.default_root_dir run")
    run(f"test --ckpt_path run/checkpoints/best.ckpt {QUIET} --data.dataset grown --out grown.json")
    assert read_json("grown.json")["nodes"] == 36


@pytest.mark.parametrize("sampler", [NeighborSampler([-1, -1], 100), ClusterSampler(2, 2), FullGraphSampler()])
def test_inductive_batches_are_those_of_the_graph_as_it_was(sampler, monkeypatch):
    monkeypatch.setattr("magna_scale.graph.inductive.ROWS_PER_BLOCK", 16)
    write_history("graph", 100), write_history("earlier", 60)
    keys = {"token_columns": ["tags"], "split_by_date": "on", "split_dates": ["2020-01-31", "2020-02-10"]}
    inductive, earlier = (
        next(iter(GraphDataModule(folder, tables=Tables(**keys), sampler=sampler, inductive=on).train_dataloader()))
        for folder, on in [("graph", True), ("earlier", False)]
    )
    assert len(inductive.x) == 60
    for name in ("x", "y", "edge_index", "edge_type"):
        torch.testing.assert_close(inductive[name], earlier[name])


def test_the_inductive_store_is_not_begun_on_a_full_disk(monkeypatch):
    write_history("graph", 100)
    tables = Tables(token_columns=["tags"], split_by_date="on")
    read(token_columns=["tags"], split_by_date="on")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(InputError, match=r"The store for validation needs .* data\.store_dir"):
        GraphDataModule("graph", tables=tables, inductive=True).prepare_data()


def test_held_out_nodes_do_not_shape_an_inductive_encoding():
    nodes = [{"id": n, "label": n % 2, "tags": f"t{n // 4}", "day": 2000 + n} for n in range(20)]
    (
        write_rows("graph/user.csv", nodes),
        write_rows("graph/item.csv", [{"id": n, "size": n, "day": 2011 + n} for n in range(3)]),
    )
    write_rows("graph/has.csv", [{"source": n, "target": 0, "paid": 1000 * (n >= 12) + n % 2} for n in range(20)])
    types = {"node_types": {"user": {"token_columns": ["tags"]}, "item": {}}, "label_type": "user"}
    edges = {"has": {"source_type": "user", "target_type": "item", "edge_columns": ["paid"]}}
    data = GraphDataModule("graph", tables=Tables(split_by_date="day", edge_types=edges, **types), inductive=True)
    encoding = data.graph.encoding
    assert (encoding.sparse_widths, encoding.edge_scaling, encoding.scaling[0]) == ((3,), ((0.5,), (0.5,)), (0,))
    assert data.graph.visible_to("train").store.type_starts == [0, 12, 13]


def test_float16_tells_a_few_months_of_dates_apart():
    write_history("graph", 200)
    tables = Tables(date_columns=["on"], ignore_columns=["tags"])
    assert len({*GraphDataModule("graph", tables=tables, feature_dtype="float16").graph.store.features[:, 1]}) == 100


def test_parquet_times_do_not_depend_on_the_machines_zone_or_calendar(monkeypatch):
    born = "IF(i = 7, TIMESTAMPTZ '1900-01-01 00:00:00+00', to_timestamp(86400 * 100 * i))"
    for folder in ("here", "there"):
        write(folder, nodes_parquet=b"", edges="source,target\n0,1\n")
        rows = f"SELECT i AS id, i % 2 AS label, {born} AS born FROM range(20) t(i)"
        duckdb.sql(f"COPY ({rows}) TO '{folder}/nodes.parquet'")
    expected, connect = read("here", date_columns=["born"]).fingerprint, duckdb.connect

    def elsewhere(**options):
        return connect(**options).execute("SET TimeZone = 'Asia/Shanghai'; SET Calendar = 'buddhist'")

    monkeypatch.setattr(duckdb, "connect", elsewhere)
    assert read("there", date_columns=["born"]).fingerprint == expected
