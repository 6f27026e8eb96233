"""The predictions file, under the user's ids and class names. See docs/formats.md."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from magna_scale.data.sql import identifier
from magna_scale.data.store import Store
from magna_scale.files import atomic, write_text, writing
from magna_scale.runs.results import FORMAT_VERSION, REMEDY

# A spreadsheet would run these as formulas. It reads a negative number as a number.
FORMULA = re.compile(r"(?!-[0-9]+(\.[0-9]+)?\Z)[=+\-@\t\r]")


def write_predictions(
    path: Path, store: Store, nodes: np.ndarray, results: dict[str, np.ndarray], origin: dict[str, Any]
) -> None:
    """``results`` has ``probabilities`` and perhaps ``embedding``, with a row for each of the rising ``nodes``."""
    as_csv, classes = path.suffix.lower() == ".csv", store.classes
    ids, names = (_cells(values, as_csv) for values in (store.ids()[nodes], classes))
    table = {"node_id": ids, "prediction": names[results["probabilities"].argmax(axis=1)]}
    columns = list(table)
    for key, titles in [("probabilities", _class_titles(classes)), ("embedding", None)]:
        if key not in results:
            continue
        parts = {f"{key}_{index}": np.ascontiguousarray(column) for index, column in enumerate(results[key].T)}
        table.update(parts)
        if not as_csv:
            columns.append(f"[{', '.join(parts)}] AS {key}")
        if as_csv or (titles and store.schema):
            columns += [f"{part} AS {identifier(title)}" for part, title in zip(parts, titles or parts, strict=True)]

    record = json.dumps({**origin, "classes": classes, "format_version": FORMAT_VERSION}, indent=2 if as_csv else None)
    form = "FORMAT csv, HEADER" if as_csv else "FORMAT parquet, KV_METADATA {magna_scale: $origin}"
    with writing(path, REMEDY), atomic(path) as temporary, duckdb.connect() as connection:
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


def _cells(values: np.ndarray | list[str] | list[int], as_csv: bool) -> np.ndarray:
    if not isinstance(values[0], str):
        return np.asarray(values, np.int64)
    return np.array([f"'{text}" if as_csv and FORMULA.match(text) else text for text in map(str, values)], object)


def _class_titles(classes: list[str] | list[int]) -> list[str]:
    """If two names differ only in their letter case, which DuckDB's columns cannot, all get their number too."""
    clash = max(Counter(str(name).lower() for name in classes).values()) > 1
    return [f"probability_{f'{number}_' * clash}{name}" for number, name in enumerate(classes)]
