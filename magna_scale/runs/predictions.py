"""The predictions file, under the user's ids and class names. See docs/formats.md."""

import json
import re
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from magna_scale.data.graph import Graph
from magna_scale.data.sql import identifier
from magna_scale.files import atomic, write_text, writing
from magna_scale.runs.results import FORMAT_VERSION, REMEDY

# A spreadsheet would run these as formulas. It reads a negative number as a number.
FORMULA = re.compile(r"(?!-[0-9]+(\.[0-9]+)?\Z)[=+\-@\t\r]")
BLOCK_CELLS = 1 << 22
MOST_BLOCK_ROWS = 122_880  # DuckDB's own block, of which each of its threads holds one


def write_predictions(
    path: Path, answers: dict[str, np.ndarray], results: dict[str, np.ndarray], graph: Graph, origin: dict[str, Any]
) -> None:
    """``answers`` has ``node_id`` and ``prediction``. ``results`` has ``probabilities``, and perhaps ``embedding``."""
    as_csv, classes = path.suffix.lower() == ".csv", list(graph.task.classes)
    table = {name: _cells(values) if as_csv else values for name, values in answers.items()}
    columns = list(table)
    for key, rows in results.items():
        titles = graph.task.columns() if key == "probabilities" else None
        parts = {f"{key}_{index}": column for index, column in enumerate(rows.T)}
        table.update(parts)
        if not as_csv:
            columns.append(f"[{', '.join(parts)}] AS {key}")
        if as_csv or (titles and graph.store.schema):
            columns += [f"{part} AS {identifier(title)}" for part, title in zip(parts, titles or parts, strict=True)]

    record = json.dumps({**origin, "classes": classes, "format_version": FORMAT_VERSION}, indent=2 if as_csv else None)
    block = min(max(BLOCK_CELLS // len(table), 2048), MOST_BLOCK_ROWS)
    parquet = f"FORMAT parquet, ROW_GROUP_SIZE {block}, KV_METADATA {{magna_scale: $origin}}"
    form = "FORMAT csv, HEADER" if as_csv else parquet
    with writing(path, REMEDY), atomic(path) as temporary, duckdb.connect() as connection:
        if 2 * block < MOST_BLOCK_ROWS:
            connection.execute("SET threads = 1")
        connection.register("scored", table)
        try:
            connection.execute(
                f"COPY (SELECT {', '.join(columns)} FROM scored) TO $path ({form})",
                {"path": str(temporary.absolute()), **({} if as_csv else {"origin": record})},
            )
        except duckdb.IOException as error:
            raise OSError(str(error)) from error
    if as_csv:
        write_text(path.with_name(f"{path.name}.json"), record + "\n")


def _cells(values: np.ndarray) -> np.ndarray:
    if values.dtype != object:
        return values
    return np.array([f"'{text}" if FORMULA.match(text) else text for text in values], object)
