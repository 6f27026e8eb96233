"""The graph store: a folder of memory-mapped ``.npy`` arrays and a manifest. See docs/formats.md."""

import hashlib
import json
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from magna_scale.data.convert import DIRECTIONS, to_arrays
from magna_scale.data.schema import Schema
from magna_scale.data.source import SPLITS, RawGraph, check_graph
from magna_scale.errors import InputError
from magna_scale.files import atomic

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
# The statistics follow from the other arrays, but their last bit may depend on the machine. Ids change no weight.
NOT_FINGERPRINTED = ("feature_mean", "feature_std", "ids", "id_text", "id_starts")


class Store:
    """An open store. Its arrays are mapped, so all processes of a machine share one copy."""

    def __init__(self, path: Path, store_dir: Path | None = None) -> None:
        self.path, self.store_dir = path, store_dir or path.parent  # they differ for a staged copy
        try:
            manifest = json.loads((path / MANIFEST).read_text(encoding="utf-8"))
            version = manifest["format_version"]
            if version > FORMAT_VERSION:
                raise InputError(
                    f"The store {path} has format {version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade magna-scale."
                )
            self._assign(manifest, {name: self._map(name, layout) for name, layout in manifest["arrays"].items()})
            self._check_indices()
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(str(error)) from error

    @classmethod
    def in_memory(cls, name: str, graph: RawGraph, symmetrize: bool) -> Self:
        """A store that is in no file, and has no fingerprint."""
        return cls._of_arrays(*_converted(name, graph, symmetrize))

    @classmethod
    def _of_arrays(cls, manifest: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        store = cls.__new__(cls)
        store._assign({**manifest, "fingerprint": ""}, arrays)
        return store

    def _assign(self, manifest: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self._manifest, self._arrays = manifest, arrays
        self.name: str = manifest["name"]
        self.fingerprint: str = manifest["fingerprint"]
        self.stand_in: bool = manifest["stand_in"]
        self.symmetric: bool = manifest["symmetric"]
        self.num_classes: int = manifest["num_classes"]
        self.num_edge_types: int = manifest.get("num_edge_types", 0)
        self.schema: Schema | None = manifest.get("schema")
        self.notes: list[str] = manifest.get("notes", [])
        self.reader_version: int = manifest.get("reader_version", 1)
        self.rowptr, self.col = arrays["rowptr"], arrays["col"]
        self.direction, self.edge_type = arrays.get("direction"), arrays.get("edge_type")
        self.features, self.labels = arrays["features"], arrays["labels"]
        self.feature_mean, self.feature_std = arrays["feature_mean"], arrays["feature_std"]
        self.feature_offset = arrays.get("feature_offset", np.zeros_like(self.feature_mean)).astype(np.float64)
        self.splits = {split: arrays[split] for split in SPLITS}
        self.num_nodes, self.num_features = self.features.shape

    def part(self, nodes: np.ndarray, rowptr: np.ndarray, col: np.ndarray, edges: np.ndarray) -> Self:
        """A copy in memory of ``nodes`` and of the edges at the positions ``edges``, numbered by place in ``nodes``."""
        arrays = {name: array for name, array in self._arrays.items() if name.startswith("feature_")}
        arrays |= {name: self._arrays[name][edges] for name in ("direction", "edge_type") if name in self._arrays}
        arrays |= {split: self.in_split(split, nodes).nonzero()[0] for split in SPLITS}
        arrays |= {"rowptr": rowptr, "col": col, "features": self.features[nodes], "labels": self.labels[nodes]}
        return self._of_arrays({**self._manifest, "symmetric": False}, arrays)

    @property
    def num_bytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def verify(self) -> None:
        """Read every byte, and refuse a store that differs from what was written."""
        if _fingerprint(self._arrays, self.num_classes) != self.fingerprint:
            raise self._damaged("its arrays do not have the fingerprint that they were written with")
        if self._manifest.get("checksum") not in (None, _checksum(self._arrays, self.schema)):
            raise self._damaged("its ids, names or statistics have changed since they were written")

    def in_split(self, split: str, nodes: np.ndarray) -> np.ndarray:
        members = self.splits[split]
        return members.take(members.searchsorted(nodes), mode="clip") == nodes if len(members) else nodes < 0

    def __reduce__(self) -> tuple[type, tuple[Path, Path]]:
        """Another process maps the files itself, instead of receiving a copy."""
        return Store, (self.path, self.store_dir)

    @property
    def title(self) -> str:
        return f"{self.name} (stand-in)" if self.stand_in else self.name

    @property
    def classes(self) -> list[str] | list[int]:
        return list(range(self.num_classes)) if self.schema is None else self.schema["classes"]

    def ids(self) -> np.ndarray:
        """The user's id of each node, as int64 or as str objects; without any, the nodes' numbers."""
        if "id_text" not in self._arrays:
            return self._arrays.get("ids", np.arange(self.num_nodes))
        text, bounds = self._arrays["id_text"].tobytes(), pairwise(self._arrays["id_starts"].tolist())
        return np.array([text[start:stop].decode() for start, stop in bounds], object)

    def summary(self) -> str:
        splits = ", ".join(f"{len(nodes):,} {split}" for split, nodes in self.splits.items())
        return (
            f"{self.title}: {self.num_nodes:,} nodes ({splits}), {len(self.col):,} directed edges, "
            f"{self.num_features:,} features, {self.num_classes} classes"
        )

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"The store {self.path} is damaged ({cause}). Delete that folder, and it is built again.")

    def _map(self, name: str, layout: dict[str, object]) -> np.ndarray:
        # Torch and numba want writable arrays. Copy-on-write gives them that, and nothing writes.
        try:
            array = np.load(self.path / f"{name}.npy", mmap_mode="r" if name == "features" else "c")
        except (ValueError, EOFError) as error:
            raise ValueError(f"{name}.npy is truncated") from error
        if _layout(array) != layout:
            raise ValueError(f"{name}.npy is not the array that the manifest lists")
        return np.asarray(array)

    def _check_indices(self) -> None:
        """Kernels trust these arrays, so even a damaged store must not lead them out of bounds."""
        rowptr = self.rowptr
        ends = len(rowptr) == self.num_nodes + 1 and rowptr[0] == 0 and rowptr[-1] == len(self.col)
        if not ends or (rowptr[1:] < rowptr[:-1]).any():
            raise ValueError("rowptr.npy does not fit the edges")
        limits = [(name, nodes, self.num_nodes) for name, nodes in [("col", self.col), *self.splits.items()]]
        if self.direction is not None:
            limits.append(("direction", self.direction, len(DIRECTIONS)))
        if self.edge_type is not None:
            limits.append(("edge_type", self.edge_type, self.num_edge_types))
        for name, indices, limit in limits:
            if indices.view(f"u{indices.itemsize}").max(initial=0) >= limit:
                raise ValueError(f"{name}.npy holds an index out of range")
        for name, nodes in self.splits.items():
            if (nodes[1:] <= nodes[:-1]).any():
                raise ValueError(f"{name}.npy is not in rising order")


def _converted(name: str, graph: RawGraph, symmetrize: bool) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    check_graph(graph)
    arrays = to_arrays(graph, symmetrize)
    manifest = {
        "format_version": FORMAT_VERSION,
        "name": name,
        "stand_in": graph.stand_in,
        "symmetric": symmetrize or not graph.directed,
        "num_classes": graph.num_classes,
        "num_edge_types": graph.num_edge_types,
        "schema": graph.schema,
        "notes": graph.notes,
        "reader_version": graph.reader_version,
        "arrays": {name: _layout(array) for name, array in arrays.items()},
    }
    return manifest, arrays


def write_store(path: Path, name: str, graph: RawGraph, symmetrize: bool = True) -> None:
    """Check and convert ``graph``. The folder appears whole or not at all."""
    manifest, arrays = _converted(name, graph, symmetrize)
    manifest["fingerprint"] = _fingerprint(arrays, graph.num_classes)
    manifest["checksum"] = _checksum(arrays, graph.schema)
    with atomic(path) as temporary:
        temporary.mkdir()
        for array_name, array in arrays.items():
            np.save(temporary / f"{array_name}.npy", array, allow_pickle=False)
        (temporary / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def _layout(array: np.ndarray) -> dict[str, object]:
    return {"dtype": array.dtype.str, "shape": list(array.shape)}


def _fingerprint(arrays: dict[str, np.ndarray], num_classes: int) -> str:
    return _digest(str(num_classes), {name: arrays[name] for name in arrays.keys() - NOT_FINGERPRINTED})


def _checksum(arrays: dict[str, np.ndarray], schema: Schema | None) -> str:
    """Of what the fingerprint leaves out."""
    return _digest(json.dumps(schema), {name: arrays[name] for name in arrays.keys() & NOT_FINGERPRINTED})


def _digest(prefix: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(prefix.encode())
    for name in sorted(arrays):
        digest.update(json.dumps([name, _layout(arrays[name])]).encode())
        digest.update(arrays[name].data)
    return digest.hexdigest()[:32]
