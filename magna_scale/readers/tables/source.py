"""A folder of tables as a source."""

import json
import math
import os
import re
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import duckdb

from magna_scale.errors import InputError
from magna_scale.files import check_space
from magna_scale.graph.schema import Schema
from magna_scale.graph.scratch import Scratch
from magna_scale.graph.source import RawGraph, file_signature
from magna_scale.graph.store import MANIFEST, Store
from magna_scale.readers.tables.files import FEATURE_FILE, FEATURE_SUFFIXES
from magna_scale.readers.tables.layout import Layout
from magna_scale.readers.tables.options import DEFAULT_TABLES, Tables
from magna_scale.readers.tables.reading import TableReader
from magna_scale.readers.tables.table import COPIES

READER_VERSION = 3  # it rises whenever the same files can give another store
# DuckDB must fetch no extension, and must hash the nodes and not the edges, whose number it only guesses.
SETTINGS = {"autoinstall_known_extensions": "false", "disabled_optimizers": "join_order,build_side_probe_side"}
FIRST_KEYS = {
    *(f"{name}_column" for name in ("id", "label", "split", "source", "target", "type")),
    *("ignore_columns", "category_columns", "unlabelled", "fill_gaps", "decimal_comma", "decimal_point"),
    *("duplicate_ids", "unknown_nodes", "directed", "split_seed", "valid_share", "test_share"),
}
THREAD_BYTES = 2**28  # what each of DuckDB's threads needs to join tables, however much it spills


@dataclass
class TableSource:
    folder: Path
    options: Tables
    use_features: bool = True
    schema: Schema | None = None  # a checkpoint's; without one, the tables make their own
    task: str = "multiclass"  # unless the schema says otherwise

    @property
    def name(self) -> str:
        return re.sub(r"[^\w.-]+", "-", self.folder.name).strip(".")[:60].replace("ogbn-", "ogbn_") or "tables"

    @property
    def layout(self) -> Layout:
        return Layout(self.folder, self.options)

    def download(self) -> None:
        """There is nothing to fetch."""

    def signature(self, reader_version: int = READER_VERSION) -> list[object]:
        task = [self.task] * (self.task != "multiclass" and self.schema is None)
        return [*self._signature(self.layout.files(), self._keys()), reader_version, *task]

    def earlier_signatures(self) -> list[list[object]]:
        """What these files and options were to each earlier reader. The first did not look into linked folders."""
        options = self._keys()
        files = [
            file
            for file in self.layout.files()
            if not any((self.folder / above).is_symlink() for above in file.relative_to(self.folder).parents[:-2])
            and (file.suffix.lower() != ".npy" or file.name == FEATURE_FILE)
        ]
        first = [] if options.pop("decimal_point") else [self._signature(files, options)]
        return [*first, *map(self.signature, range(2, READER_VERSION))]

    def was_read_earlier_into(self, store: Store) -> bool:
        """Whether an earlier reader made ``store``, and no file was written since. A careful copy keeps these times."""
        written = 0
        with suppress(InputError):  # that reader passed over what it could not open
            written = max(file.stat().st_mtime_ns for file in self.layout.files())
        return store.reader_version < READER_VERSION and written <= (store.path / MANIFEST).stat().st_mtime_ns

    def read(self, scratch: Scratch) -> RawGraph:
        before = self.signature()
        text = sum(
            file.stat().st_size
            for file in self.layout.files()
            if file.suffix.lower() not in (".parquet", *FEATURE_SUFFIXES)
        )
        check_space(scratch.folder.parent, text, f"Reading {self.folder}", "Set data.store_dir to a larger disk.")
        limits = {"temp_directory": str(scratch.folder / "spilled")}
        if scratch.memory < math.inf:
            memory = int(max(scratch.memory / 3, 2 * THREAD_BYTES))  # its allocator maps over twice what it uses
            limits["memory_limit"] = f"{memory}B"
            limits["threads"] = str(min(memory // THREAD_BYTES, os.cpu_count() or 1))
        with duckdb.connect(config={**limits, **SETTINGS}) as connection:
            connection.execute("SET streaming_buffer_size = '32MB'")  # or its other threads would mostly wait
            connection.execute("SET enable_progress_bar = false; SET parquet_metadata_cache = true")
            connection.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'")  # and not the machine's
            graph = TableReader(connection, scratch, self.layout, self.use_features, self.schema).read(self.task)
        graph.reader_version = READER_VERSION
        graph.table_keys = self.options.changes()
        shutil.rmtree(scratch.folder / COPIES, ignore_errors=True)
        if self.signature() != before:
            raise InputError(f"The tables in {self.folder} changed while they were read; run this again.")
        return graph

    def _keys(self) -> dict[str, Any]:
        """The later ones only where they are set, so that stores keep their names."""
        keys, defaults = asdict(self.options), asdict(DEFAULT_TABLES)
        return {
            key: x
            for key, x in keys.items()
            if key in FIRST_KEYS or json.dumps(x, default=str) != json.dumps(defaults[key])
        }

    def _signature(self, files: list[Path], options: dict[str, Any]) -> list[object]:
        # Unlike the time of its last change, a file's ctime cannot be carried over by a copy.
        places = [[str(file), file.stat().st_ctime_ns] for file in files]
        return [file_signature(files), places, options, self.schema]
