"""ogbn-arxiv and ogbn-products, read from the raw files of OGB's own layout.

The ogb package is not imported: that starts a version check over the network, and its dataset classes
prompt on standard input and write into the dataset's folder.
"""

import csv
import importlib.metadata
import logging
import warnings
import zipfile
import zlib
from pathlib import Path, PurePosixPath

import numpy as np

from magna_scale.data.readers.download import download
from magna_scale.data.source import SPLITS, RawGraph, file_signature
from magna_scale.errors import InputError
from magna_scale.files import atomic, one_builder, writing

log = logging.getLogger(__name__)

DATASETS = ("ogbn-arxiv", "ogbn-products")


def metadata(name: str) -> dict[str, str]:
    """The dataset's column of ogb's table: its address, split, number of classes and so on."""
    table = importlib.metadata.distribution("ogb").locate_file("ogb/nodeproppred/master.csv")
    return {row[""]: row[name] for row in csv.DictReader(table.read_text().splitlines())}


class OGBSource:
    def __init__(self, name: str, root: Path, features: bool = True) -> None:
        self.name, self.facts = name, metadata(name)
        self.folder = root / name.replace("-", "_")
        self.archive = root / f"{self.facts['download_name']}.zip"
        self.marker = self.folder / "STAND-IN.txt"
        raw, split = self.folder / "raw", self.folder / "split" / self.facts["split"]
        self.files = {
            "num_nodes": raw / "num-node-list.csv.gz",
            "num_edges": raw / "num-edge-list.csv.gz",
            "labels": raw / "node-label.csv.gz",
            "features": raw / "node-feat.csv.gz",
            "edges": raw / "edge.csv.gz",
            **{name: split / f"{name}.csv.gz" for name in SPLITS},
        }
        if not features:
            del self.files["features"]

    def download(self) -> None:
        if not self._has_files():
            with (
                writing(self.folder, "Set data.root to a writable folder with space, or to one with the data."),
                one_builder(self.folder),
            ):
                if not self._has_files():
                    self._fetch_and_unpack()
        for file in self.files.values():
            if not file.is_file():
                raise InputError(f"{file} is missing. {self._remedy()}")

    def signature(self) -> list[object]:
        return [*file_signature(list(self.files.values())), self.marker.exists()]

    def read(self, scratch: Path) -> RawGraph:
        num_nodes, num_edges = (self._table(part, 1, 1).item() for part in ("num_nodes", "num_edges"))
        featured = "features" in self.files
        return RawGraph(
            labels=self._table("labels", num_nodes, 1)[:, 0],
            splits={split: self._table(split, None, 1)[:, 0] for split in SPLITS},
            edges=self._table("edges", num_edges, 2, np.int32),
            features=self._table("features", num_nodes, None, np.float32) if featured else np.empty((num_nodes, 0)),
            num_classes=int(self.facts["num classes"]),
            directed=self.facts["add_inverse_edge"] == "False",
            origin={part: str(file) for part, file in self.files.items()},
            stand_in=self.marker.exists(),
        )

    def _table(self, part: str, rows: int | None, columns: int | None, dtype: type = np.int64) -> np.ndarray:
        file = self.files[part]
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # on an empty file
                table: np.ndarray = np.loadtxt(file, dtype, delimiter=",", ndmin=2, encoding="utf-8-sig")
        except (EOFError, OSError, ValueError, zlib.error) as error:
            cause = str(error).split(";")[0].rstrip(".")
            raise InputError(f"{file} is truncated or damaged: {cause}. {self._remedy()}") from error
        for noun, found, expected in zip(("rows", "columns"), table.shape, (rows, columns), strict=True):
            if expected not in (None, found):
                raise InputError(f"{file} has {found} {noun}, where {expected} belong. {self._remedy()}")
        return table

    def _remedy(self) -> str:
        return f"Restore it from {self.facts['url']}, or move {self.folder} away to download it afresh."

    def _has_files(self) -> bool:
        """A failed download by ogb itself leaves empty folders, which count as nothing."""
        return any(path.is_file() for path in self.folder.rglob("*"))

    def _fetch_and_unpack(self) -> None:
        url, ours = self.facts["url"], not self.archive.exists()
        remedy = f"Fetch {url} on a machine with a network, save it as {self.archive}, and run this again."
        if ours:
            download(url, self.archive, remedy)
        log.info("Unpacking %s", self.archive)
        try:
            with atomic(self.folder) as temporary, zipfile.ZipFile(self.archive) as archive:
                temporary.mkdir()
                for member in archive.infolist():
                    top, *rest = PurePosixPath(member.filename).parts
                    if top == self.archive.stem and rest and not member.is_dir():
                        member.filename = "/".join(rest)
                        archive.extract(member, temporary)
                if not (temporary / "raw").is_dir():
                    raise zipfile.BadZipFile(f"it has no folder {self.archive.stem}/raw")
                (temporary / "processed").mkdir(exist_ok=True)  # ogb's own loader expects it
                for empty in sorted(self.folder.rglob("*"), reverse=True):
                    empty.rmdir()
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            if ours:
                self.archive.unlink()
            raise InputError(f"{self.archive} is truncated or damaged: {error}. {remedy}") from error
        if ours:
            self.archive.unlink()
