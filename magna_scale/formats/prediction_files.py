"""The predictions file, under the user's ids and class names. See docs/formats.md."""

import glob
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from magna_scale.files import atomic, write_text, writing
from magna_scale.formats.results import FORMAT_VERSION, REMEDY, origin_file
from magna_scale.graph.graph import Graph
from magna_scale.graph.sql import identifier, literal

# A spreadsheet would run these as formulas. It reads a negative number as a number.
FORMULA = re.compile(r"(?!-[0-9]+(\.[0-9]+)?\Z)[=+\-@\t\r]")
BLOCK_CELLS = 1 << 22
MOST_BLOCK_ROWS = 122_880  # DuckDB's own block, of which each of its threads holds one


class PredictionsWriter:
    """Takes the rows in their order. Several pieces wait in ``folder``, and without one there must be just one."""

    def __init__(self, path: Path, graph: Graph, folder: Path | None) -> None:
        self.path, self.graph, self.folder, self.as_csv = path, graph, folder, path.suffix.lower() == ".csv"
        self._pieces: list[str] = []

    def add(
        self,
        ids: np.ndarray,
        estimates: np.ndarray,
        embeddings: np.ndarray | None,
        node_types: np.ndarray | None = None,
    ) -> None:
        task = self.graph.task
        self._table, self._columns = {"node_id": self._cells(ids)}, ["node_id"]
        if node_types is not None:
            self._table["node_type"] = self._cells(node_types)
            self._columns.append("node_type")
        if task.has_probabilities:
            self._add_predictions(task.predictions(estimates))
        named = self.as_csv or self.graph.store.schema is not None or not task.has_probabilities
        self._add_rows("probabilities", estimates, task.columns() if named else (), task.has_probabilities)
        if embeddings is not None:
            titles = [f"embedding_{index}" for index in range(embeddings.shape[1])]
            self._add_rows("embedding", embeddings, titles if self.as_csv else (), True)
        self._block = min(max(BLOCK_CELLS // len(self._table), 2048), MOST_BLOCK_ROWS)
        if self.folder is not None:
            self._pieces.append(str(self.folder.absolute() / f"{len(self._pieces)}.parquet"))
            with self._connected() as connection:
                self.folder.mkdir(exist_ok=True)
                form = f"FORMAT parquet, ROW_GROUP_SIZE {self._block}, DICTIONARY_SIZE_LIMIT 0"
                connection.execute(f"COPY scored TO $path ({form})", {"path": self._pieces[-1]})
            self._table = {}

    def finish(self, origin: dict[str, Any]) -> None:
        facts = {**origin, "classes": list(self.graph.task.classes), "format_version": FORMAT_VERSION}
        record = json.dumps(facts, indent=2 if self.as_csv else None)
        parquet = f"FORMAT parquet, ROW_GROUP_SIZE {self._block}, KV_METADATA {{magna_scale: $origin}}"
        pieces = ", ".join(literal(glob.escape(piece)) for piece in self._pieces)
        source = f"read_parquet([{pieces}], hive_partitioning = false)" if pieces else "scored"
        with writing(self.path, REMEDY), atomic(self.path) as temporary, self._connected() as connection:
            connection.execute(
                f"COPY (SELECT {', '.join(self._columns)} FROM {source}) TO $path "
                f"({'FORMAT csv, HEADER' if self.as_csv else parquet})",
                {"path": str(temporary.absolute()), **({} if self.as_csv else {"origin": record})},
            )
        if self.as_csv:
            write_text(origin_file(self.path), record + "\n")

    @contextmanager
    def _connected(self) -> Iterator[duckdb.DuckDBPyConnection]:
        with writing(self.path, REMEDY), duckdb.connect() as connection:
            if self._pieces or 2 * self._block < MOST_BLOCK_ROWS:  # more threads would hold more blocks
                connection.execute("SET threads = 1")
            connection.execute("SET enable_external_file_cache = false; SET enable_progress_bar = false")
            if self._table:
                connection.register("scored", self._table)
            try:
                yield connection
            except duckdb.IOException as error:
                raise OSError(str(error)) from error

    def _add_predictions(self, predictions: np.ndarray) -> None:
        """A node without estimates gets none. DuckDB takes their NaN for NULL."""
        task, value = self.graph.task, "prediction"
        if task.name == "multilabel":
            predictions = np.array([json.dumps(names, ensure_ascii=False) for names in predictions], object)
            kind = "VARCHAR" if isinstance(task.classes[0], str) else "BIGINT"
            value = value if self.as_csv else f"json_extract_string(prediction, '$[*]')::{kind}[]"
        self._table["prediction"] = self._cells(predictions)
        self._columns.append(f"CASE WHEN probabilities_0 IS NOT NULL THEN {value} END AS prediction")

    def _add_rows(self, key: str, rows: np.ndarray, titles: Sequence[str], listed: bool) -> None:
        """As a column for each of ``titles``, and in Parquet, if ``listed``, as one column of lists."""
        parts = {f"{key}_{index}": column for index, column in enumerate(rows.T)}
        self._table.update(parts)
        self._columns += [f"[{', '.join(parts)}] AS {key}"] * (listed and not self.as_csv)
        self._columns += [f"{part} AS {identifier(title)}" for part, title in zip(parts, titles, strict=False)]

    def _cells(self, values: np.ndarray) -> np.ndarray:
        if values.dtype != object or not self.as_csv:
            return values
        return np.array([f"'{text}" if FORMULA.match(text) else text for text in values], object)
