"""Warnings about what can be read, but is probably not what the user means."""

import re
from collections.abc import Iterator

import numpy as np

from magna_scale.data.readers.tables.numbers import LIKE_A_GAP
from magna_scale.data.readers.tables.options import Tables
from magna_scale.data.readers.tables.table import Table
from magna_scale.data.readers.tables.text import column_key
from magna_scale.data.schema import Feature

LIKE_NO_LABEL = re.compile(r"-1|-9+|[?-]|unknown|unlabell?ed|none|missing")
MEASUREMENT = re.compile(r"[-+]?[0-9]*[.,][0-9]*[1-9][0-9]*([eE][-+]?[0-9]+)?")
TOTAL = r"(?i)((grand|sub)[ -]?)?(totals?|sum|mean|average|summe|gesamt|totale|totaal|合计|合計):?"
BOOKKEEPING = re.compile(r"index|level 0|(train|val|valid|validation|test) mask")
ID_NAME = re.compile(r"(.* )?(id|no|nr|number|key|account)")
TIME_NAME = re.compile(r".*(time|date|epoch|stamp).*|.* at")
HUGE = 1e19  # float32 cannot hold its square


def class_doubts(names: list[str], labelled: int, options: Tables) -> Iterator[str]:
    if options.unlabelled is None or len(options.unlabelled):  # [] says that every label is a class
        suspects = [name for name in names if name.casefold() in LIKE_A_GAP]
        suspects += [name for name in names if LIKE_NO_LABEL.fullmatch(name.casefold()) and len(names) > 2]
        for name in suspects[:1]:
            yield f"{name} counts as a class; if it means no label, list it in data.tables.unlabelled"
    if len(names) > max(labelled / 2, 20):
        yield (
            f"{labelled:,} labels fall into {len(names):,} classes. Each value is a class, so put a "
            "measurement into bins first"
        )
    elif number := next(filter(MEASUREMENT.fullmatch, names), None):
        yield f"the label {number} looks like a measurement, and counts as a class. Put measurements into bins first"
    known = set(names)
    for name in names:
        pieces = [piece.strip() for piece in re.split(r"[,;|]", name)]
        if re.fullmatch(r"\[.*\]|\{.*\}|\(.*,.*\)", name, re.DOTALL) or (len(pieces) > 1 and known & {*pieces}):
            yield f"the label {name[:60]} looks like a list of labels, and counts as one class. Give each node one"
            break


def row_doubts(table: Table, id_key: str, features: np.ndarray, edges: np.ndarray) -> Iterator[str]:
    """A total, or a header again, is a node without edges. A last row that sums the others is a total by any name."""
    sums = len(features) > 4 and features[-1].any() and not (edges == len(features) - 1).any()
    sums = sums and np.allclose(features[:-1].sum(axis=0, dtype=np.float64), features[-1], rtol=1e-3, atol=0)
    query = "SELECT node, id FROM nodes WHERE regexp_full_match(id, $1) OR id = $2 OR node = $3 ORDER BY node LIMIT 5"
    for node, name in table.rows(query, TOTAL, table.names[id_key], len(features) - 1 if sums else -1):
        if not (edges == node).any():
            yield f"the row {name!r} of {table.path.name} counts as a node; if it is a total or a header, remove it"
            break


def feature_doubts(feature: Feature, block: np.ndarray) -> Iterator[str]:
    name, key = feature["name"], column_key(feature["name"])
    remedy = "if it is none, list it in data.tables.ignore_columns"
    if BOOKKEEPING.fullmatch(key):
        yield f"column {name!r} counts as a feature; {remedy}"
    elif feature["kind"] == "number" and _identifies(key, block[:, 0]):
        yield f"column {name!r} has another whole number for each node, like an id, and counts as a feature; {remedy}"


def _identifies(key: str, values: np.ndarray) -> bool:
    """Nearly all are enough, since float32 merges a few long ids."""
    telling = ID_NAME.fullmatch(key) or (len(values) >= 20 and not TIME_NAME.fullmatch(key))
    return bool(telling) and all(
        (each == each.round()).all() and len(np.unique(each)) >= 0.99 * len(each) for each in (values[:256], values)
    )
