"""What each column of a nodes table is as a feature."""

import re
from pathlib import Path

import numpy as np

from magna_scale.errors import listing
from magna_scale.graph.schema import MOST_NAMES, Feature
from magna_scale.readers.feature_file import open_matrix
from magna_scale.readers.tables import dates
from magna_scale.readers.tables.files import FEATURE_FILE
from magna_scale.readers.tables.nodes import Nodes, numbered, only_visible
from magna_scale.readers.tables.numbers import NUMBER_TYPE, as_list, as_number, is_gap
from magna_scale.readers.tables.options import ROLES
from magna_scale.readers.tables.table import Table, as_text
from magna_scale.readers.tables.text import column_key

SAMPLE_ROWS = 1000
UNITS = {"category": "categories", "list": "numbers", "embedding": "numbers", "tokens": "tokens", "text": "terms"}


def find_features(nodes: Nodes, files: list[list[Path]]) -> tuple[list[Feature], list[Feature]]:
    """The dense and the sparse ones: each column that has no other role, in the table's order, and then the files.

    A width of 0 is left for reading to find.
    """
    table, options = nodes.table, nodes.options
    roles: dict[str, str] = {}
    for role in ROLES:
        for key in (table.require(name, role) for name in getattr(options, role)):
            if roles.setdefault(key, role) != role:
                raise table.refusal(key, f"is in data.tables.{roles[key]} and in {role}", "Keep it in one")
    taken = {table.require(name, "ignore_columns") for name in options.ignore_columns} | nodes.roles
    taken |= {nodes.date} - roles.keys()
    keys = [key for key in table.names if key not in taken]
    lists = _list_columns(table, [key for key in keys if key not in roles])
    dense: list[Feature] = []
    sparse: list[Feature] = []
    for key in keys:
        feature, role = Feature(name=table.names[key], kind="number", width=1, categories=[]), roles.get(key, "")
        if role == "category_columns":
            cells = numbered(table.select({"name": (key, table.name(key, mixed=True))}))
            query = f"SELECT name {only_visible(cells)}"
            few = len(table.rows(f"SELECT DISTINCT name FROM ({query}) LIMIT {MOST_NAMES + 1}")) <= MOST_NAMES
            names = table.distinct(query, key, "List it in data.tables.ignore_columns") if few else []
            feature.update({"kind": "category", "width": len(names), "categories": names})
        elif role == "token_columns":
            feature.update({"kind": "tokens", "width": 0})
        elif role == "text_columns":
            feature.update({"kind": "text" if options.text_encoder == "hashed" else "embedding", "width": 0})
        elif role == "date_columns":
            feature.update({"kind": "date", "width": dates.WIDTH})
        elif key in lists:
            query = f"SELECT len(items) FROM ({table.select({'items': (key, as_list)})}) WHERE len(items) LIMIT 1"
            for (width,) in table.rows(query):
                feature.update({"kind": "list", "width": width})
        (dense if feature["width"] or feature["kind"] == "embedding" else sparse).append(feature)
    for first, *_ in files:
        name = FEATURE_FILE if options.features is None else first.name
        width = open_matrix(first).shape[1] if is_dense(first) else 0
        (dense if is_dense(first) else sparse).append(Feature(name=name, kind="file", width=width, categories=[]))
    return dense, sparse


def is_dense(file: Path) -> bool:
    return file.suffix.lower() == ".npy"


def describe(nodes: Nodes, features: list[Feature]) -> None:
    table, alone = nodes.table, "none, so the training labels are the input" if nodes.labelled else "none"
    nodes.notes.append(f"Features: {listing(map(_title, features)) or alone}")
    used = {*nodes.roles, nodes.date, *(column_key(feature["name"]) for feature in features)}
    unused = [name for key, name in table.names.items() if key not in used]
    if unused := unused + ["one without a name"] * table.nameless:
        nodes.notes.append(f"Node columns not used: {listing(unused)}")


def _title(feature: Feature) -> str:
    name, kind = feature["name"], feature["kind"]
    if kind == "number":
        return name
    if kind == "date":
        return f"{name} (a date)"
    if kind == "file":
        kind = "tokens" if feature["categories"] else "list"
    return f"{name} ({feature['width']:,} {UNITS[kind]})"


def likely_role(table: Table, key: str) -> str:
    """The key under which a column belongs that is not all numbers, as its first cells suggest."""
    cells = f"FROM ({table.select({'cell': (key, as_text)})}) WHERE NOT {is_gap('cell')} LIMIT {SAMPLE_ROWS}"
    rows = table.rows(f"SELECT cell, isfinite({as_number('cell', 'VARCHAR', None)}) FROM ({cells})")
    texts = np.array([text for text, _ in rows], object)

    def most(test: list[bool] | np.ndarray) -> bool:
        return 2 * int(np.count_nonzero(test)) > len(texts)

    if most(
        [
            number or re.fullmatch(r"[-+]?[0-9]{1,3}([.,][0-9]{3})+([.,][0-9]+)?", text) is not None
            for text, number in rows
        ]
    ):
        return "ignore_columns"
    if any(most(np.isfinite(dates.parse(texts, day_first))) for day_first in (True, False)):
        return "date_columns"
    if 5 * sum(re.search(r"^\[.*\]$|[^ ][;|][^ ]", text) is not None for text in texts) > len(texts):
        return "token_columns"
    if 2 * len({*texts}) <= max(len(texts), 20):
        return "category_columns"
    return "text_columns" if most([" " in text for text in texts]) else "ignore_columns"


def _list_columns(table: Table, keys: list[str]) -> set[str]:
    """Those whose first cell that is no gap is a list. The search goes past the top rows only if it must."""
    lists = set()
    for scan, columns in table.scans:
        unknown = [key for key in keys if not NUMBER_TYPE.fullmatch(columns[key].type)]
        for limit in ("LIMIT 100", ""):
            if not unknown:
                break
            cells = ", ".join(f"{columns[key].value}::VARCHAR" for key in unknown)
            rows = f"SELECT [{cells}] AS cells FROM {scan.source} {limit}"
            stacked = f"SELECT unnest(range({len(unknown)})) AS place, trim(unnest(cells)) AS cell FROM ({rows})"
            query = f"SELECT place, bool_or(cell LIKE '[%') FROM ({stacked}) WHERE NOT {is_gap('cell')} GROUP BY 1"
            seen = {unknown[place]: is_list for place, is_list in table.rows(query)}
            lists |= {key for key, is_list in seen.items() if is_list}
            unknown, keys = ([key for key in each if key not in seen] for each in (unknown, keys))
    return lists
