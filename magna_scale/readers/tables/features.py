"""Fitting the columns of a table of nodes or of edges, and turning them into features."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy.sparse import issparse

from magna_scale.columns.category import Category, Tokens
from magna_scale.columns.cells import Cells, FitRows, as_text
from magna_scale.columns.column import Column, NumericColumn
from magna_scale.columns.kinds import ENOUGH_ROWS, from_state, infer_kind, text_kind
from magna_scale.columns.number import Number, parse_numbers
from magna_scale.columns.time import Time
from magna_scale.columns.vector import SparseVector, Vector
from magna_scale.errors import InputError, TableError, listing
from magna_scale.graph.schema import Feature, column_key
from magna_scale.graph.sparse_features import SparseBlock
from magna_scale.readers.tables.files import JSON_SUFFIXES, suffix_of
from magna_scale.readers.tables.options import ROLES
from magna_scale.readers.tables.table import Table

BLOCK_BYTES = 2**25
LEAST_COPIES = 5  # rows for each value of a column that is taken for a copy of the label


def fit_columns(
    table: Table, keys: list[str], files: list[str], rows: FitRows, objection: Callable[[Cells], str | None]
) -> tuple[list[Column], list[str]]:
    """The fitted columns among ``keys``, and the names of the others with the reasons.

    ``files`` are the keys of those that lie beside the table. ``objection`` may leave out a column that no key names.
    """
    roles = named_roles(table)
    columns = []
    left_out = []
    problems = []
    for key in keys:
        cells = table.cells(key)
        own = rows if key in files else rows.of(cells.values)
        try:
            kind = _kind_of_file(cells) if key in files else _kind(cells, roles.get(key), own, objection)
            column = None if isinstance(kind, str) else kind.fit(cells, own)
        except TableError as error:
            problems.append(str(error))
            continue
        if column is not None and column.width:
            columns.append(replace(column, file=key in files))
        else:
            left_out.append(f"{cells.name} ({kind if isinstance(kind, str) else 'empty in training'})")
    if problems:
        raise TableError("\n".join(problems[:20]))
    return columns, left_out


def named_roles(table: Table) -> dict[str, str]:
    """For each column that a setting gives a kind, or leaves out, that setting."""
    roles: dict[str, str] = {}
    for role in ROLES:
        for key in map(column_key, getattr(table.options, role)):
            if key in table.names and roles.setdefault(key, role) != role:
                raise table.cells(key).refusal(f"is in data.tables.{roles[key]} and in {role}", "Keep it in one")
    return roles | dict.fromkeys(map(column_key, table.options.ignore_columns), "ignore_columns")


def kept_columns(table: Table, states: list[Feature], files: list[str]) -> list[Column]:
    """A checkpoint's columns. Files count by their kind and order, since another graph's may have other names."""
    columns = list(map(from_state, states))
    spare = list(files)
    for column in columns:
        key = next((key for key in spare if column.file and _kind_of_file(table.cells(key)) is type(column)), None)
        if key is not None:
            spare.remove(key)
            column.name = table.names[key]
        elif column.file:
            raise InputError(
                f"The checkpoint needs the features of {column.name}; name such a file in data.tables.features."
            )
        elif column_key(column.name) not in table.names:
            first = table.parts.parts[0]
            if len(table) and not (
                isinstance(first, Path) and suffix_of(first) in JSON_SUFFIXES
            ):  # whose keys are optional
                raise InputError(f"{table.title} has no column {column.name!r}, which the checkpoint needs; add it.")
            table.add(column.name, pa.chunked_array([pa.nulls(len(table), pa.string())]))
    return columns


def dense_features(table: Table, columns: list[Column], count: int) -> tuple[np.ndarray, np.ndarray]:
    """[count, F] float32 for the table's rows and for nodes without one, and the offsets that they lack."""
    width = sum(column.width for column in columns)
    if not width:
        return np.empty((count, 0), np.float32), np.empty(0)
    step = min(max(BLOCK_BYTES // (8 * width), 256), Cells.block_rows)
    cells = [replace(table.cells(column_key(column.name)), block_rows=step) for column in columns]

    def blocks() -> Iterator[np.ndarray]:
        for parts in zip(*(column.transform(own) for column, own in zip(columns, cells, strict=True)), strict=True):
            yield np.hstack([part.toarray() if issparse(part) else part for part in parts], dtype=np.float32)
        absent = np.concatenate([column.absent(own) for column, own in zip(columns, cells, strict=True)])
        for start in range(len(table), count, step):
            yield np.tile(absent, (min(step, count - start), 1))

    features = table.loader.scratch.concatenate(blocks(), np.float32, (width,))
    offsets = [column.offsets or [] if isinstance(column, NumericColumn) else [] for column in columns]
    padded = [np.pad(own, (0, column.width - len(own))) for column, own in zip(columns, offsets, strict=True)]
    return features, np.concatenate(padded)


def sparse_features(table: Table, column: Column) -> SparseBlock:
    cells = table.cells(column_key(column.name))
    scratch = table.loader.scratch
    cells.block_rows = max(scratch.block_rows(cells.values.nbytes // max(len(cells), 1)), 256)
    return SparseBlock.from_blocks(column.transform(cells), column.width, scratch)


def describe(what: str, columns: list[Column], left_out: list[str]) -> list[str]:
    """A line for each kind of column."""
    kinds: dict[str, list[str]] = {}
    for column in columns:
        kinds.setdefault(column.describe(), []).append(column.name)
    lines = [f"{what} columns:" if columns else f"{what} columns: none"]
    lines += [f"    {listing(names, 30)}: {kind}" for kind, names in kinds.items()]
    return [*lines, f"{what} columns left out: {listing(left_out, 30)}"] if left_out else lines


def copies_label(cells: Cells, labels: np.ndarray, rows: FitRows) -> bool:
    """Whether the training rows hold the numeric label itself, or a value that the class alone decides."""
    if pa.types.is_nested(cells.values.type) or len(labels) < ENOUGH_ROWS:
        return False
    texts = as_text(cells.values.filter(rows.train_sample).combine_chunks()).fill_null("")
    if labels.ndim > 1:
        numbers = parse_numbers(texts, cells.conventions.shown_mark or ".")
        return any(len(np.unique(own)) > 2 and np.allclose(numbers, own, 1e-7, 0, equal_nan=True) for own in labels.T)
    values = np.asarray(texts.dictionary_encode().indices)
    of_class = np.zeros(labels.max() + 1, values.dtype)
    of_class[labels] = values
    return values.max() > 0 and np.bincount(values).min() >= LEAST_COPIES and bool((of_class[labels] == values).all())


def _kind(
    cells: Cells, role: str | None, rows: FitRows, objection: Callable[[Cells], str | None]
) -> type[Column] | str:
    named: dict[str | None, type[Column] | str] = {
        "number_columns": Number,
        "category_columns": Category,
        "token_columns": Tokens,
        "text_columns": text_kind(cells),
        "date_columns": Time,
        "ignore_columns": "ignored",
    }
    return named.get(role) or objection(cells) or infer_kind(cells, rows)


def _kind_of_file(cells: Cells) -> type[Column]:
    items = cells.values.type.value_type
    return SparseVector if pa.types.is_struct(items) else Tokens if pa.types.is_string(items) else Vector
