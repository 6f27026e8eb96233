"""Targets with a column for each label or number: float32, with NaN for what is unknown."""

from contextlib import suppress

import numpy as np

from magna_scale.errors import listing
from magna_scale.graph.sql import literal
from magna_scale.readers.tables.lists import list_items, separators_of
from magna_scale.readers.tables.nodes import Nodes
from magna_scale.readers.tables.numbers import GAPS, SETTLE, Numbers
from magna_scale.readers.tables.text import column_key

ZERO, ONE = "0([.]0*)?|false", "1([.]0*)?|true"
SAMPLE_ROWS = 4096


def read_targets(nodes: Nodes, task: str, names: list[str] | None, added: int) -> tuple[list[str], np.ndarray]:
    """The columns' names and the matrix. ``names`` are a checkpoint's, and then the table needs no targets."""
    if task == "multilabel" and isinstance(nodes.options.label_column, str) and not _is_one_label(nodes, names):
        names, targets = _from_lists(nodes, names, added)
    else:
        names, targets = _from_columns(nodes, task, names, added)
    if task == "multilabel":
        counts = np.sum([(block == 1).sum(axis=0) for block in nodes.table.scratch.split(targets)], axis=0)
        counted = zip(names + nodes.unknown_classes, counts, strict=True)
        nodes.notes.append(f"Labels: {listing((f'{name} ({n:,})' for name, n in counted), 50)}")
    else:
        nodes.notes.append(f"Numeric targets: {listing(names)}")
    sample = targets[:: len(targets) // SAMPLE_ROWS + 1]
    known = sample[~np.isnan(sample).any(axis=1)]
    if len(known) >= 20 and np.isin(known, (0, 1)).all():
        if task == "regression":
            nodes.notes.append("Warning: the targets are only 0 and 1. If they are labels, set data.task to multilabel")
        elif len(names) > 1 and (known.sum(axis=1) == 1).all():
            nodes.notes.append("Warning: nodes seem to have one label each, which suits data.task multiclass better")
    return names, targets


def _is_one_label(nodes: Nodes, names: list[str] | None) -> bool:
    """Whether the column holds 0 or 1 for a label that its header names."""
    if names is not None:
        return [column_key(name) for name in names] == nodes.targets
    return _all_match(nodes, "label", f"({ZERO}|{ONE})")


def _all_match(nodes: Nodes, text: str, pattern: str) -> bool:
    query = f"SELECT bool_and(regexp_full_match(lower({text}), $1)) {_known(nodes)}"
    return bool(nodes.table.rows(query, pattern)[0][0])


def _known(nodes: Nodes) -> str:
    skipped = "".join(f" AND label <> {literal(name)}" for name in nodes.skipped)
    return f"FROM nodes WHERE (label = '[]' OR lower(label) NOT IN ({GAPS})){skipped}"


def _from_columns(nodes: Nodes, task: str, names: list[str] | None, added: int) -> tuple[list[str], np.ndarray]:
    table, numbers = nodes.table, Numbers(nodes.table, nodes.options, nodes.skipped)
    names = [table.names[key] for key in nodes.targets] if names is None else names
    present = [place for place, name in enumerate(names) if column_key(name) in nodes.targets]
    targets = table.scratch.zeros((nodes.listed + added, len(names)), np.float32)
    targets[:] = np.nan
    numbers.read([column_key(names[place]) for place in present], targets[: nodes.listed], np.array(present, int))
    skipped = []
    for name in nodes.options.unlabelled or ():
        with suppress(ValueError):
            skipped.append(np.float32(float(str(name))))
    first = 0
    for block in table.scratch.split(targets):
        block[np.isin(block, skipped)] = np.nan
        bad = np.isinf(block) if task == "regression" else ~(np.isnan(block) | (block == 0) | (block == 1))
        for row, place in np.argwhere(bad)[:1]:
            raise _refusal(nodes, column_key(names[place]), first + int(row), task)
        first += len(block)
    if numbers.doubt is not None:
        nodes.notes.append(f"Warning: the mark in column {names[numbers.doubt[1]]!r} may group thousands. {SETTLE}")
    return names, nodes.kept_of(targets, added)


def _refusal(nodes: Nodes, key: str, row: int, task: str) -> Exception:
    table = nodes.table
    text = table.cell(key, row)
    ((node,),) = table.rows("SELECT id FROM listed WHERE rowid = $1", row)
    wanted, other = ("a finite number", "multiclass") if task == "regression" else ("0 or 1", "regression")
    remedy = f"Correct it, leave it empty if it is unknown, or set data.task to {other} if the column is like that"
    return table.refusal(key, f"holds {text[:60]!r} for node {node!r}, which is not {wanted}", remedy)


def _from_lists(nodes: Nodes, names: list[str] | None, added: int) -> tuple[list[str], np.ndarray]:
    table = nodes.table
    known = _known(nodes)
    items = list_items("label", table.types[nodes.label or nodes.id], separators_of(table, "label", known))
    pairs = f"FROM (SELECT node, unnest({items}) AS name {known}) WHERE name <> ''"
    ((shortest, longest, repeats),) = table.rows(
        f"SELECT min(len(items)), max(len(items)), bool_or(list_unique(items) < len(items)) "
        f"FROM (SELECT {items} AS items {known})"
    )
    if repeats and shortest == longest and _all_match(nodes, f"array_to_string({items}, ' ')", f"(({ZERO}|{ONE}) ?)+"):
        places = f"SELECT node, unnest(range({longest}))::VARCHAR AS name, unnest({items}) AS item {known}"
        pairs = f"FROM ({places}) WHERE regexp_full_match(lower(item), '{ONE}')"
        names = names or list(map(str, range(longest)))
        nodes.notes.append("Each list holds 0 or 1 for every label, so the labels are named by their places")
    if table.rows("SELECT 1 FROM nodes WHERE lower(label) = 'none' LIMIT 1"):
        nodes.notes.append("Warning: a label of none counts as unknown; write [] for a node that has no label")
    if names is None:
        assert nodes.label is not None
        remedy = "Name a column of lists, or several columns of 0 and 1, in data.tables.label_column"
        names = table.distinct(f"SELECT name {pairs}", nodes.label, remedy)
        if not names:
            raise table.refusal(nodes.label, "holds no label", remedy)
    else:
        nodes.note_unknown_classes(f"SELECT name {pairs}", names)
    columns = names + nodes.unknown_classes
    targets = table.scratch.zeros((nodes.kept + added, len(columns)), np.float32)
    targets[:] = np.nan
    for block in table.stream(f"SELECT node {known}"):
        targets[block["node"]] = 0
    for block in table.stream(f"SELECT node, list_position($1, name) - 1 AS place {pairs} AND place >= 0", columns):
        targets[block["node"], block["place"]] = 1
    return names, targets
