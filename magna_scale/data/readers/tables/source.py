"""A folder of tables as a source."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from magna_scale.data.convert import ROWS_PER_BLOCK
from magna_scale.data.readers.tables.doubts import folder_doubts, row_doubts
from magna_scale.data.readers.tables.edges import Edges
from magna_scale.data.readers.tables.features import Features
from magna_scale.data.readers.tables.files import FEATURE_FILE, SUFFIXES, by_number, feature_file, table_files
from magna_scale.data.readers.tables.nodes import Nodes
from magna_scale.data.readers.tables.options import Tables
from magna_scale.data.readers.tables.table import Table
from magna_scale.data.schema import Schema
from magna_scale.data.source import SPLITS, RawGraph, file_signature, split_warnings
from magna_scale.data.store import MANIFEST, Store
from magna_scale.errors import InputError, listing

READER_VERSION = 2  # it rises whenever the same files can give another store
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
        return [*self._signature(self._files(), asdict(self.options)), READER_VERSION]

    def earlier_signatures(self) -> list[list[object]]:
        """What these files and options were to each earlier reader. The first did not look into linked folders."""
        options = asdict(self.options)
        files = [
            file
            for file in self._files()
            if not any((self.folder / above).is_symlink() for above in file.relative_to(self.folder).parents[:-2])
            and (file.suffix.lower() != ".npy" or file.name == FEATURE_FILE)
        ]
        return [] if options.pop("decimal_point") else [self._signature(files, options)]

    def was_read_earlier_into(self, store: Store) -> bool:
        """Whether an earlier reader made ``store``, and no file was written since. A careful copy keeps these times."""
        written = 0
        with suppress(InputError):  # that reader passed over what it could not open
            written = max(file.stat().st_mtime_ns for file in self._files())
        return store.reader_version < READER_VERSION and written <= (store.path / MANIFEST).stat().st_mtime_ns

    def holds(self, path: Path) -> bool:
        """Whether a file there would be one of the tables, or a part of one."""
        folder, path = self.folder.resolve(), path.resolve()
        names = [table + end for table in ("nodes", "edges") for end in ("", *SUFFIXES)]
        return path.is_relative_to(folder) and path.relative_to(folder).parts[0].lower() in names

    def read(self, scratch: Path) -> RawGraph:
        before = self.signature()
        with duckdb.connect(config={"temp_directory": str(scratch / "spilled"), **SETTINGS}) as connection:
            connection.execute("SET enable_progress_bar = false; SET parquet_metadata_cache = true")
            graph = self._read(connection, scratch)
        if self.signature() != before:
            raise InputError(f"The tables in {self.folder} changed while they were read; run this again.")
        return graph

    def _files(self) -> list[Path]:
        features = feature_file(self.folder)
        return [*table_files(self.folder, "nodes"), *table_files(self.folder, "edges"), *filter(None, [features])]

    def _signature(self, files: list[Path], options: dict[str, Any]) -> list[object]:
        # Unlike the time of its last change, a file's ctime cannot be carried over by a copy.
        places = [[str(file), file.stat().st_ctime_ns] for file in files]
        return [file_signature(files), places, options, self.schema]

    def _table(self, connection: duckdb.DuckDBPyConnection, scratch: Path, name: str, *settings: str) -> Table:
        files = table_files(self.folder, name)
        # Where the order of the rows means nothing, it stays that of the names, and so does the fingerprint.
        if name == "nodes" and (self.options.duplicate_ids or (self.use_features and feature_file(self.folder))):
            files = by_number(files)
        return Table(connection, files, self.folder, scratch, {key: getattr(self.options, key) for key in settings})

    def _read(self, connection: duckdb.DuckDBPyConnection, scratch: Path) -> RawGraph:
        options, given = self.options, self.schema
        notes: list[str] = []
        node_table = self._table(connection, scratch, "nodes", "id_column", "label_column")
        edge_table = self._table(connection, scratch, "edges", "source_column", "target_column")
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
        offsets = np.zeros(matrix.shape[1]) if reader.offsets is None else reader.offsets.astype(np.float64)
        means = (_means(matrix, splits["train"]) + offsets).tolist() if given is None else given["means"]
        if options.fill_gaps is not None and (gaps := np.isnan(matrix)).any():
            np.copyto(matrix, np.array(means if options.fill_gaps == "mean" else 0) - offsets, where=gaps)
            notes.append(f"Gaps filled with {options.fill_gaps}: {gaps.sum():,}")

        relations = edges.relations() if given is None else given["relations"]
        pairs, types = edges.read(relations)
        doubts = [*row_doubts(node_table, nodes.id, matrix, pairs), *folder_doubts(node_table, edge_table)]
        notes += [f"Warning: {doubt}" for doubt in doubts]
        notes += split_warnings(labels, splits["train"], classes) if given is None else []
        return RawGraph(
            features=matrix,
            offsets=reader.offsets,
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
            reader_version=READER_VERSION,
        )


def _means(matrix: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Over the training nodes that have a value, and 0 if none has."""
    sums, counts = np.zeros((2, matrix.shape[1]))
    for start in range(0, len(train), ROWS_PER_BLOCK):
        block = matrix[train[start : start + ROWS_PER_BLOCK]]
        sums += np.nansum(block, axis=0, dtype=np.float64)
        counts += (~np.isnan(block)).sum(axis=0)
    return (sums / counts.clip(min=1)).astype(np.float32)
