"""Warnings about what can be read, but is probably not what the user means."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from magna_scale.errors import listing
from magna_scale.graph.schema import Feature
from magna_scale.readers.tables.files import FEATURE_FILE, numbered_in_sequence
from magna_scale.readers.tables.numbers import LIKE_A_GAP
from magna_scale.readers.tables.options import Tables
from magna_scale.readers.tables.table import EXACT_BELOW, ROUNDED_REMEDY, Table
from magna_scale.readers.tables.text import column_key

LIKE_NO_LABEL = re.compile(r"-(1|9+)([.,]0+)?|[?-]|unknown|unlabell?ed|none|missing|\(?blank\)?|#[a-z/0]+[!?]")
MEASUREMENT = re.compile(r"[-+]?[0-9]*[.,][0-9]*[1-9][0-9]*([eE][-+]?[0-9]+)?")
BRACKETED = re.compile(r"\[.*\]|\{.*\}|c?\(.*,.*\)", re.DOTALL)
INTERVAL = re.compile(r"[(\[]\s*[-+]?([0-9.e+]+|inf),\s*[-+]?([0-9.e+]+|inf)\s*[)\]]", re.IGNORECASE)
TOTAL = (
    r"(?i)((grand|sub)[ -]?)?"
    r"(all|totals?( g[eé]n[eé]ral)?|sum|mean|average|summe|gesamt(ergebnis|summe)?|totale|totaal|合计|合計):?"
)
BOOKKEEPING = re.compile(r"index|level 0|null dask index|(train|val|valid|validation|test) mask")
ID_NAME = re.compile(r"(.* )?(id|no|nr|number|key|account|acct)")
QUANTITY_NAME = re.compile(
    r".*(time|date|epoch|stamp|created|amount|balance|income|salary|revenue|price|population|bytes|views|followers).*"
    r"|.* (at|count)"
)
UNIX_TIMES = 1.2e9, 2e9  # 2008 to 2033
# What else a folder of parts can hold, and what that says of the parts.
FOLDER_DOUBTS = {
    "_delta_log": "is a Delta table, whose replaced and deleted rows are read too. Export it as plain Parquet",
    ".hoodie": "is a Hudi table, whose replaced and deleted rows are read too. Export it as plain Parquet",
    "_temporary": "holds _temporary, so the job that wrote it may not have finished. If so, write it again",
}
HUGE = 1e19  # float32 cannot hold its square


def class_doubts(names: list[str], labelled: int, options: Tables) -> Iterator[str]:
    if options.unlabelled is None or len(options.unlabelled):  # [] says that every label is a class
        suspects = [name for name in names if name.casefold() in LIKE_A_GAP]
        suspects += [name for name in names if LIKE_NO_LABEL.fullmatch(name.casefold()) and len(names) > 2]
        for name in suspects[:1]:
            yield f"{name} counts as a class; if it means no label, list it in data.tables.unlabelled"
    if len(names) > max(labelled / 2, 20):
        yield (
            f"{labelled:,} labels fall into {len(names):,} classes. Each value is a class, so for a "
            "measurement set data.task to regression"
        )
    elif number := next(filter(MEASUREMENT.fullmatch, names), None):
        yield f"the label {number} looks like a measurement, and counts as a class. If so, set data.task to regression"
    for name in islice(_label_lists(names), 1):
        yield f"the label {name[:60]} looks like a list of labels, and counts as one class. Set data.task to multilabel"


def _label_lists(names: list[str]) -> Iterator[str]:
    """In a name such as "Health, Safety and Environment", some piece occurs nowhere else."""
    if all(map(INTERVAL.fullmatch, names)) and any(name[0] + name[-1] not in ("[]", "()") for name in names):
        return  # bins, such as (0, 10]
    pieces = {name: {piece.strip() for piece in re.split(r"[,;|]", name)} for name in names}
    uses = Counter(piece for own in pieces.values() for piece in own)
    for name, own in pieces.items():
        shared = [uses[piece] > 1 for piece in own]
        if BRACKETED.fullmatch(name) or (len(own) > 1 and (all(shared) or (any(shared) and ", " not in name))):
            yield name


def row_doubts(table: Table, id_key: str, features: np.ndarray, ends: list[np.ndarray]) -> Iterator[str]:
    """A total, or a header again, is a node without edges. A last row that sums the others is a total by any name."""
    linked = np.zeros(len(features), bool)
    for block in (block for nodes in ends for block in table.scratch.split(nodes)):
        linked[block] = True
    sums = len(features) > 4 and features[-1].any() and not linked[-1]
    sums = sums and np.allclose(features[:-1].sum(axis=0, dtype=np.float64), features[-1], rtol=1e-3, atol=0)
    query = "SELECT node, id FROM nodes WHERE regexp_full_match(id, $1) OR id = $2 OR node = $3 ORDER BY node LIMIT 5"
    for node, name in table.rows(query, TOTAL, table.names[id_key], len(features) - 1 if sums else -1):
        if not linked[node]:
            yield f"the row {name!r} of {table.path.name} counts as a node; if it is a total or a header, remove it"
            break
    exact = inexact = reached = 0  # linked nodes whose id float32 holds; nodes whose id it does not; those linked
    for large in table.stream(
        "SELECT node, n::FLOAT::DOUBLE = n AS exact FROM (SELECT node, TRY_CAST(id AS DOUBLE) AS n FROM nodes) "
        f"WHERE abs(n) BETWEEN {EXACT_BELOW['FLOAT']} AND {EXACT_BELOW['DOUBLE']}"
    ):
        held, others = (linked[large["node"][side]] for side in (large["exact"], ~large["exact"]))
        exact, inexact, reached = exact + held.sum(), inexact + len(others), reached + others.sum()
    if exact >= 10 and inexact >= 5 and not reached:
        yield f"the edges reach only those long ids that float32 can hold, as if they were rounded. {ROUNDED_REMEDY}"


def folder_doubts(table: Table) -> Iterator[str]:
    for name, doubt in FOLDER_DOUBTS.items():
        if any((table.path / name).glob("*")):
            yield f"{table.path.name} {doubt}"


def file_doubts(nodes: Table, files: list[list[Path]], expected: bool) -> Iterator[str]:
    """``expected`` is whether a file of the default name would have been read."""
    for path in islice(nodes.folder.glob("features.*"), expected and not files):
        yield (
            f"{path.name} is not read. Features come as columns of the nodes, as {FEATURE_FILE}, or as the files that "
            "data.tables.features names"
        )
    for first, *_ in files:
        if first.suffix.lower() != ".json" and not (nodes.listed or numbered_in_sequence(nodes.files)):
            above = nodes.path if nodes.path.is_dir() else nodes.folder
            order = listing((os.path.relpath(path, above) for path in nodes.files), 3)
            yield (
                f"the rows of {first.name} are taken to follow the parts of {above.name} in the order "
                f"{order}, which their names leave in doubt. If they do not, save the nodes as one file"
            )


def feature_doubts(feature: Feature, block: np.ndarray, offset: float) -> Iterator[str]:
    """``offset`` has been subtracted from the block's first column."""
    name = feature["name"]
    remedy = "if it is none, list it in data.tables.ignore_columns"
    if BOOKKEEPING.fullmatch(column_key(name)):
        yield f"column {name!r} counts as a feature; {remedy}"
    elif feature["kind"] == "number" and _identifies(name, block[:, 0], offset):
        yield f"column {name!r} has another whole number for each node, like an id, and counts as a feature; {remedy}"


def _identifies(name: str, values: np.ndarray, offset: float) -> bool:
    """Nearly all must differ, since float32 merges a few long ids. Ids run on, or are long and of one length."""
    for some in (values[:256], values):
        known = some[~np.isnan(some)].astype(np.float64) + offset
        if (known != known.round()).any() or len(np.unique(known)) < 0.99 * len(known):
            return False
    key = column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    if ID_NAME.fullmatch(key):
        return len(known) > 1
    if len(known) < 20 or QUANTITY_NAME.fullmatch(key):
        return False
    low, high = known.min(), known.max()
    running = high - low < 2 * len(known) or (np.diff(known) > 0).all()
    long = np.median(known) >= 1e6 or (low >= 1e4 and len(f"{low:.0f}") == len(f"{high:.0f}"))
    return bool(running or long) and not UNIX_TIMES[0] <= low <= high <= UNIX_TIMES[1]
