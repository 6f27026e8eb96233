"""A folder of tables as a source."""

import re
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import duckdb
import numpy as np

from magna_scale.data.convert import ROWS_PER_BLOCK
from magna_scale.data.readers.tables.edges import Edges
from magna_scale.data.readers.tables.features import FILE, Features
from magna_scale.data.readers.tables.files import SUFFIXES, table_files
from magna_scale.data.readers.tables.nodes import Nodes
from magna_scale.data.readers.tables.options import Tables
from magna_scale.data.readers.tables.table import Table, UnevenLines
from magna_scale.data.schema import Schema
from magna_scale.data.source import SPLITS, RawGraph, file_signature
from magna_scale.errors import InputError, listing

# DuckDB must fetch no extension, and must hash the nodes and not the edges, whose number it only guesses.
SETTINGS = {"autoinstall_known_extensions": "false", "disabled_optimizers": "join_order,build_side_probe_side"}


@dataclass
class TableSource:
    folder: Path
    options: Tables
    use_features: bool = True
    schema: Schema | None = None  # a checkpoint's; without one, the tables make their own

    @property
    def name(self) -> str:
        return re.sub(r"[^\w.-]+", "-", self.folder.name).strip(".")[:60].replace("ogbn-", "ogbn_") or "tables"

    def download(self) -> None:
        """There is nothing to fetch."""

    def signature(self) -> list[object]:
        files = [*table_files(self.folder, "nodes"), *table_files(self.folder, "edges"), *self.folder.glob(FILE)]
        # Unlike the time of its last change, a file's ctime cannot be carried over by a copy.
        places = [[str(file), file.stat().st_ctime_ns] for file in files]
        return [file_signature(files), places, asdict(self.options), self.schema]

    def holds(self, path: Path) -> bool:
        """Whether a file there would be one of the tables, or a part of one."""
        folder, path = self.folder.resolve(), path.resolve()
        names = [table + end for table in ("nodes", "edges") for end in ("", *SUFFIXES)]
        return path.is_relative_to(folder) and path.relative_to(folder).parts[0].lower() in names

    def read(self) -> RawGraph:
        before = self.signature()
        with tempfile.TemporaryDirectory() as scratch:
            try:
                with _connect(scratch) as connection:
                    graph = self._read(connection, None)
            except UnevenLines:
                with _connect(scratch) as connection:
                    graph = self._read(connection, Path(scratch, "copies"))
        if self.signature() != before:
            raise InputError(f"The tables in {self.folder} changed while they were read; run this again.")
        return graph

    def _read(self, connection: duckdb.DuckDBPyConnection, copies: Path | None) -> RawGraph:
        options, given = self.options, self.schema
        notes: list[str] = []
        node_table = Table(connection, self.folder, copies, "nodes", options.id_column, "id_column")
        edge_table = Table(connection, self.folder, copies, "edges", options.source_column, "source_column")
        nodes = Nodes(node_table, options, None if given is None else given["classes"], notes)
        edges = Edges(edge_table, options, None if given is None else given["relations"], notes)
        added = edges.add_unknown_nodes() if options.unknown_nodes == "add" else 0

        classes = nodes.classes() if given is None else given["classes"]
        labels = nodes.labels(classes)
        counts = np.bincount(labels + 1, minlength=len(classes) + 1)[1:]
        notes.append(f"Classes: {listing((f'{name} ({n:,})' for name, n in zip(classes, counts, strict=True)), 50)}")
        splits = nodes.splits(labels)

        reader = Features(nodes, self.folder)
        features = given["features"] if given is not None else reader.find() if self.use_features else []
        matrix = reader.read(features, added)
        means = _means(matrix, splits["train"]) if given is None else given["means"]
        if options.fill_gaps is not None and (gaps := np.isnan(matrix)).any():
            np.copyto(matrix, np.array(means, np.float32) if options.fill_gaps == "mean" else 0, where=gaps)
            notes.append(f"Gaps filled with {options.fill_gaps}: {gaps.sum():,}")

        relations = edges.relations() if given is None else given["relations"]
        pairs, types = edges.read(relations)
        return RawGraph(
            features=matrix,
            labels=labels,
            edges=pairs,
            splits=splits,
            num_classes=len(classes),
            directed=options.directed,
            origin=dict.fromkeys(["features", "labels", "edges", *SPLITS], str(self.folder)),
            edge_types=types,
            num_edge_types=len(relations or ()),
            own=True,
            ids=nodes.ids(),
            schema=Schema(classes=classes, relations=relations, features=features, means=means),
            notes=[*notes, *node_table.warnings, *edge_table.warnings],
        )


def _connect(scratch: str) -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"temp_directory": scratch, **SETTINGS}).execute("SET enable_progress_bar = false")


def _means(matrix: np.ndarray, train: np.ndarray) -> list[float]:
    """Over the training nodes that have a value, and 0 if none has."""
    sums, counts = np.zeros((2, matrix.shape[1]))
    for start in range(0, len(train), ROWS_PER_BLOCK):
        block = matrix[train[start : start + ROWS_PER_BLOCK]]
        sums += np.nansum(block, axis=0, dtype=np.float64)
        counts += (~np.isnan(block)).sum(axis=0)
    return (sums / counts.clip(min=1)).astype(np.float32).tolist()
