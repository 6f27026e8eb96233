"""A column's kind is told from its training rows, and what was decided holds for a later table."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from table_files import kinds_of, scaled, write

from magna_scale import GraphDataModule, InputError, Tables
from magna_scale.readers.tables.source import TableSource

ROWS = np.arange(100)
RANDOM = np.random.default_rng(0)
NOISE = RANDOM.normal(size=100).round(2)
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(RANDOM.integers(1000, size=100), "D")
WORDS = np.array(["oak", "desk", "steel", "lamp", "wide", "chair", "small", "red"])
NO_EDGES = pd.DataFrame({"source": [], "target": []})


def graph(values, name="v", labels=None, **columns):
    labels = np.resize(["a", "b"], len(values)) if labels is None else labels
    nodes = pd.DataFrame({"id": [f"n{row}" for row in range(len(values))], "label": labels, name: list(values)})
    return {"nodes": nodes.assign(**columns), "edges": NO_EDGES}


def module(tables, task=None, **keys):
    return GraphDataModule.from_data(tables, tables=Tables(**keys), task=task)


def read_later(first, later, **keys):
    return TableSource(later, Tables(), schema=module(first, **keys).graph.store.schema).read_in_memory()


KINDS = {
    "number": [
        NOISE,
        NOISE.astype(str),
        ROWS % 7,
        [f"${each:,.2f}" for each in 5000 * NOISE],
        pd.to_timedelta(ROWS % 9, "h"),
    ],
    "flag": [NOISE > 0, np.where(NOISE > 0, "Yes", "no"), (NOISE > 0).astype(int)],
    "category": [
        np.resize(["Oslo", "New York, NY", "Lima"], 100),
        WORDS[ROWS % 7],
        [f"0{row % 7}123" for row in ROWS],
        np.resize(["1", "2", "3+", "many", "few"], 100),
    ],
    "tokens": [[separator.join(RANDOM.choice(WORDS, 1 + row % 3)) for row in ROWS] for separator in (";", "|", ", ")]
    + [[list(range(row % 4)) for row in ROWS], [str(WORDS[: row % 3].tolist()) for row in ROWS]],
    "text": [
        [" ".join(RANDOM.choice(WORDS, 6)) for _ in ROWS],
        ["".join(RANDOM.choice([*"กขคงจฉชซ"], 30)) for _ in ROWS],
    ],
    "date": [DAYS, DAYS.strftime("%d.%m.%Y"), DAYS.strftime("%b %d, %Y"), DAYS.date],
    "vector": [
        [[each, 1.5] for each in NOISE],
        [json.dumps([each, 2]) for each in NOISE],
        [f"{each} 0.5" for each in NOISE],
    ],
}


@pytest.mark.parametrize(("kind", "values"), [(kind, each) for kind in KINDS for each in KINDS[kind]])
def test_the_kind_is_told_also_beside_gaps(kind, values):
    values = [None if row % 11 == 3 else each for row, each in enumerate(values)]
    assert kinds_of(module(graph(values)).graph.store) == {"v": kind}


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("customerId", 10**9 + 7 * ROWS, "an id"),
        ("ref", 500 + RANDOM.permutation(100), "a row number"),
        ("email", [f"user{row}@example.org" for row in ROWS], "a name or an id"),
        ("full_name", [f"Ann Lee{row}" for row in ROWS], "a name or an id"),
        ("coded", 7 * (ROWS % 2), "a copy of the label"),
        ("spelled", np.resize(["x", "y"], 100), "a copy of the label"),
        ("blank", [None] * 100, "empty in training"),
    ],
)
def test_what_is_no_feature_is_left_out_unless_a_key_names_it(name, values, reason):
    tables = graph(values, name, x=NOISE)
    assert f"Node columns left out: {name} ({reason})" in module(tables).graph.store.notes
    assert name in kinds_of(module(tables, category_columns=[name]).graph.store)


@pytest.mark.parametrize(
    "counts", [(DAYS - pd.Timestamp("1899-12-30")).days, DAYS.as_unit("s").astype(int), DAYS.strftime("%Y%m%d")]
)
def test_a_count_with_the_name_of_a_date_is_one(counts):
    written, counted, plain = (
        module(graph(*each)).graph.store for each in [(DAYS,), (counts, "created_at"), (counts,)]
    )
    assert (counted.features.tolist(), kinds_of(plain)) == (written.features.tolist(), {"v": "number"})


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("number", [f"{each} kg" for each in NOISE]),
        ("number", [f"{row % 24}:{row % 50:02}:05" for row in ROWS]),
        ("number", [f"${1000 * row:,}.00" if row % 3 else "$-" for row in ROWS]),
        ("number", [f"{row}.5K" if row % 2 else "950" for row in ROWS]),
        ("category", np.where(ROWS % 19, np.where(NOISE > 0, "yes", "no"), "maybe")),
        ("category", np.resize(["10.15.7", "11.2", "12.0.1"], 100)),
        ("category", pd.cut(NOISE, 3)),
        ("tokens", [",".join(map(str, range(101 + row % 7, 102 + row % 7 + row % 3))) for row in ROWS]),
        ("date", DAYS.strftime("%A, %B %d, %Y")),
        ("date", DAYS.strftime("%d/%b/%Y:%H:%M:%S -0700")),
        ("date", DAYS.to_period("M")),
        ("vector", list(torch.tensor(NOISE)[:, None] * torch.ones(3))),
    ],
)
def test_less_usual_spellings(kind, values):
    assert kinds_of(module(graph(values)).graph.store) == {"v": kind}


def test_a_copy_of_a_numeric_label_is_left_out():
    assert kinds_of(module(graph(NOISE, labels=NOISE, twice=2 * NOISE + 1), "regression").graph.store) == {
        "twice": "number"
    }


def test_the_columns_of_edges_have_kinds_too():
    edges = pd.DataFrame({"source": "n0", "target": [f"n{row}" for row in ROWS], "paid": NOISE, "on": DAYS})
    edges = edges.assign(rail=WORDS[ROWS % 3], edge_id=ROWS, source_label=ROWS % 2)
    tables = graph(NOISE, split="train") | {"edges": edges}
    features = module(tables).graph.store.schema["edge_types"][""]["features"]
    assert {each["name"]: each["kind"] for each in features} == {"paid": "number", "on": "date", "rail": "category"}
    assert [module(tables, edge_columns=keys).edge_dim for keys in ([], ["paid"], None)] == [11, 1, None]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *[
            ("1,234.50", 1234.5),
            ("1.234,50", 1234.5),
            ("1\u00a0234,5", 1234.5),
            ("1'234.5", 1234.5),
            ("12,34,567.5", 1234567.5),
        ],
        *[
            ("-$12.50", -12.5),
            ("(12.50)", -12.5),
            ("12,50 €", 12.5),
            ("USD 7", 7),
            ("−3", -3),
            ("12.5%", 0.125),
            ("5-", -5),
        ],
        *[("1,234,567", 1234567), ("+1.5E3", 1500), ("1,5e3", 1500), ("\uff11\uff12", 12)],
    ],
)
def test_numbers_as_they_are_formatted(text, number):
    assert module(graph([text, "2"]), number_columns=["v"]).graph.store.features[0, 0] == number


@pytest.mark.parametrize("gap", [None, "NA", "?", "n/a", "-", "\\N"])
def test_a_gap_is_filled_and_marked(gap):
    tables = graph(["1", "2", "9", gap], split="train")
    assert module(tables).graph.store.features.tolist() == [[1, 0], [2, 0], [9, 0], [2, 1]]
    assert module(tables, fill_gaps="mean").graph.store.features[3].tolist() == [4]
    assert read_later(graph([1, 2, 9], split="train"), tables).features[3].tolist() == [2]


@pytest.mark.parametrize("wild", [-999, 1e19, 1e99, np.inf])
def test_a_wild_value_leaves_the_others_their_differences(wild):
    x = scaled(module(graph(np.where(ROWS % 30 == 0, wild, NOISE), split="train"))).x[:, 0]
    assert x.abs().max() <= 3
    assert np.corrcoef(x[ROWS % 30 > 0], NOISE[ROWS % 30 > 0])[0, 1] > 0.98


@pytest.mark.parametrize("constant", [0, 1, 1000])
def test_what_training_has_not_seen_vary_counts_for_nothing(constant):
    weeks = pd.Timestamp("2024-03-18") + pd.to_timedelta(ROWS % 28, "D")
    first = graph(weeks, fee=constant, split="train")
    scaler = module(first).graph.scaler
    x = scaler.nodes(torch.tensor(read_later(first, graph(weeks + pd.Timedelta(days=91), fee=1200)).features))
    assert x[:, 0].unique().tolist() == [scaled(module(first)).x[:, 0].max()]
    assert x.any(dim=0).tolist() == [True, False, True, False, False, True, False, False]  # the time, and the weekday


@pytest.mark.parametrize(
    ("first", "later", "same_as", "key"),
    [
        (["25/03/2024", "01/02/2024"], "01/02/2024", 1, "date_columns"),
        (["1/25/40", "1/25/80"], "1/25/40", 0, "date_columns"),
        (["1000000000000", "1100000000000", "5000000000"], "5000000000", 2, "date_columns"),
        (["0,5", "1,234"], "1,234", 1, "number_columns"),
        (["a, b;c", "a, b"], "a, b", 1, "token_columns"),
        (["True", "False"], "TRUE", 0, "category_columns"),
    ],
)
def test_a_format_is_kept_for_a_later_table(first, later, same_as, key):
    tables = graph(first, split="train")
    found = [read_later(tables, graph(cells), **{key: ["v"]}) for cells in ([later], first)]
    alone, whole = (
        each.sparse[0].rows(0, len(each.labels)).toarray() if each.sparse else each.features for each in found
    )
    assert alone[0].tolist() == whole[same_as].tolist()


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        *((["0", "1", "2", marker], [0, 1, 2]) for marker in ("-1", "unknown", "?", "None", "NA", "999")),
        (["-1", "1"], [-1, 1]),
        (["-1", "-2", "0"], [-2, -1, 0]),
        (["caf\u00e9", "cafe\u0301", "CAFÉ", "caf\u00e9", "tea", "tea", "tea."], ["café", "tea"]),
        (["(0, 10]", "(10, 20]"], ["(0, 10]", "(10, 20]"]),
        (["Health", "Health, Safety and Environment"], ["Health", "Health, Safety and Environment"]),
    ],
)
def test_classes(labels, classes):
    assert module(graph(NOISE[: len(labels)], labels=labels)).classes == list(map(str, classes))


@pytest.mark.parametrize(
    ("labels", "task", "remedy", "keys"),
    [
        (["-1", "0", "1"], None, "unlabelled", {"unlabelled": []}),
        (["none", "low", "high"], None, "unlabelled", {"unlabelled": []}),
        (["NA", "EU", "APAC"], None, "unlabelled", {"unlabelled": []}),
        (["a", "b", "a, b"], None, "multilabel", {"task": "multiclass"}),
        (["a|b", "b|c"], None, "multilabel", {"task": "multilabel"}),
        (200 + NOISE, None, "regression", {"task": "regression"}),
        (np.where(ROWS % 30, 20 + NOISE, -999), "regression", "-999.*unlabelled", {"unlabelled": [-999]}),
    ],
)
def test_doubtful_labels_are_refused_until_a_key_settles_them(labels, task, remedy, keys):
    tables = graph(NOISE[: len(labels)], labels=labels)
    with pytest.raises(InputError, match=remedy):
        module(tables, task)
    assert np.nanmin(module(tables, **{"task": task} | keys).graph.store.labels) >= 0


def test_a_label_that_no_node_lacks_is_refused():
    tables = graph(NOISE, spam=np.where(ROWS % 2, 1, np.nan), big=NOISE > 0)
    with pytest.raises(InputError, match="no node lacks the label 'spam'"):
        module(tables, "multilabel", label_column=["big", "spam"]).graph.training_labels()


def test_a_list_of_labels_keeps_its_separator():
    first, later = (
        graph([1, 2], labels=labels) for labels in (["Food, drink;Travel", "Travel"], ["Food, drink", "Travel"])
    )
    assert read_later(first, later, task="multilabel").labels.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("of_users", ["0", ""])
def test_a_number_that_only_unlabelled_nodes_differ_in_still_tells_them_apart(of_users):
    users = "".join(f"u{row},{'ab'[row % 2]},{of_users}\n" for row in range(40))
    folder = write(nodes=f"id,label,size\n{users}s0,,2.5\ns1,,-7\ns2,,40\n", edges="source,target\nu0,s0\n")
    shops = scaled(GraphDataModule(folder, standardize=True)).x[40:, 0]
    assert shops[1] < shops[0] < shops[2]
