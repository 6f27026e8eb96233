"""Cora, CiteSeer and PubMed with their public split, in PyG's own layout and parsed by PyG."""

import warnings
from pathlib import Path

from magna_scale.data.readers.download import download
from magna_scale.data.scratch import Scratch
from magna_scale.data.source import SPLITS, RawGraph, file_signature
from magna_scale.errors import InputError
from magna_scale.files import one_builder, writing

URL = "https://github.com/kimiyoung/planetoid/raw/master/data"
FOLDERS = {"cora": "Cora", "citeseer": "CiteSeer", "pubmed": "PubMed"}
PARTS = ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index")


class PlanetoidSource:
    def __init__(self, name: str, root: Path) -> None:
        # PyG names the folder as its user spelt the dataset.
        spellings = sorted(path for path in root.glob("*") if path.name.lower() == name)
        self.name = name
        self.folder = (spellings[0] if spellings else root / FOLDERS[name]) / "raw"
        self.files = {part: self.folder / f"ind.{name}.{part}" for part in PARTS}

    def download(self) -> None:
        if not self._missing():
            return
        remedy = (
            f"Fetch {', '.join(file.name for file in self._missing())} from {URL}/ on a machine with a "
            f"network, put them in {self.folder}, and run this again."
        )
        with writing(self._missing()[0], remedy), one_builder(self.folder):
            for file in self._missing():
                download(f"{URL}/{file.name}", file, remedy)

    def signature(self) -> list[object]:
        return file_signature(list(self.files.values()))

    def read(self, scratch: Scratch) -> RawGraph:
        from torch_geometric.io.planetoid import read_file, read_planetoid_data

        parts = {}
        with warnings.catch_warnings(action="ignore"):  # the pickles name modules that have since moved
            try:
                for part in PARTS:
                    suspect = self.files[part]
                    parts[part] = read_file(str(self.folder), self.name, part)
                if len(parts["test.index"]) != len(parts["tx"]):
                    raise ValueError(f"it has {len(parts['test.index'])} rows, where {len(parts['tx'])} belong")
                suspect = self.folder
                data = read_planetoid_data(str(self.folder), self.name)
            except Exception as error:  # a damaged pickle can raise anything
                raise InputError(
                    f"{suspect} is truncated or damaged: {error}. Delete it, and it is fetched from {URL}/ again."
                ) from error
        masks = data.train_mask, data.val_mask, data.test_mask
        return RawGraph(
            features=data.x.numpy(),
            labels=data.y.numpy(),
            edges=data.edge_index.T.numpy(),
            splits={split: mask.nonzero()[:, 0].numpy() for split, mask in zip(SPLITS, masks, strict=True)},
            num_classes=parts["y"].size(1),
            directed=False,
            origin=dict.fromkeys(["features", "labels", "edges", *SPLITS], str(self.folder)),
        )

    def _missing(self) -> list[Path]:
        return [file for file in self.files.values() if not file.is_file()]
