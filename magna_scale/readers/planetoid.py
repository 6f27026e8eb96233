"""Cora, CiteSeer and PubMed with their public split, in PyG's layout."""

import codecs
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from magna_scale.errors import InputError
from magna_scale.files import one_builder, writing
from magna_scale.graph.scratch import Scratch
from magna_scale.graph.source import SPLITS, RawGraph, file_signature
from magna_scale.readers.download import download

URL = "https://github.com/kimiyoung/planetoid/raw/master/data"
FOLDERS = {"cora": "Cora", "citeseer": "CiteSeer", "pubmed": "PubMed"}
PARTS = ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index")
VALIDATION_NODES = 500  # which follow the training nodes


class _SparseFields:
    """Receives the attributes of a pickled CSR matrix, so that they can be checked before SciPy uses them."""


class _ArraysOnly(pickle.Unpickler):
    """The files are pickles, which could call any function that they name."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("scipy", "csr_matrix"): _SparseFields,
            ("collections", "defaultdict"): defaultdict,
            ("__builtin__", "list"): list,
            ("builtins", "list"): list,
            ("_codecs", "encode"): codecs.encode,  # Python 3 saves bytes so under the older protocols
        }
        package = module.partition(".")[0]  # the modules within it have moved over the years
        if (package, name) not in allowed:
            raise pickle.UnpicklingError(f"it names {module}.{name}, and not only arrays and lists")
        return allowed[package, name]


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
        parts = {}
        try:
            for part, suspect in self.files.items():
                parts[part] = _read_part(suspect, part)
            if len(parts["test.index"]) != len(parts["tx"]):
                raise ValueError(f"it has {len(parts['test.index'])} rows, where {len(parts['tx'])} belong")
            suspect = self.folder
            return _assembled(parts, str(self.folder))
        except Exception as error:  # a damaged pickle can raise anything
            raise InputError(
                f"{suspect} is truncated or damaged: {error}. Delete it, and it is fetched from {URL}/ again."
            ) from error

    def _missing(self) -> list[Path]:
        return [file for file in self.files.values() if not file.is_file()]


def _read_part(file: Path, part: str) -> Any:
    from scipy.sparse import csr_array

    if part == "test.index":
        return np.array(file.read_text(encoding="utf-8").split(), np.int64)
    with file.open("rb") as handle:
        content = _ArraysOnly(handle, encoding="latin1").load()
    if not isinstance(content, _SparseFields):
        return content
    fields = vars(content)
    matrix = csr_array((fields["data"], fields["indices"], fields["indptr"]), fields["_shape"])
    matrix.check_format()
    return matrix.toarray()


def _assembled(parts: dict[str, Any], origin: str) -> RawGraph:
    """``allx`` and ``ally`` hold the first nodes, and ``tx`` and ``ty`` those that ``test.index`` lists.

    CiteSeer has nodes in neither. As in PyG, their features are 0, and so is their class.
    """
    test = parts["test.index"]
    num_nodes = int(test.max()) + 1
    features = np.zeros((num_nodes, parts["allx"].shape[1]), np.float32)
    features[: len(parts["allx"])] = parts["allx"]
    features[test] = parts["tx"]
    labels = np.zeros(num_nodes, np.int64)
    labels[: len(parts["ally"])] = parts["ally"].argmax(axis=1)
    labels[test] = parts["ty"].argmax(axis=1)
    edges = [(node, other) for node, others in parts["graph"].items() for other in others if other != node]
    num_train = len(parts["y"])
    return RawGraph(
        features=features,
        labels=labels,
        edges=np.array(edges, np.int64),
        splits={"train": np.arange(num_train), "valid": num_train + np.arange(VALIDATION_NODES), "test": test},
        num_classes=parts["y"].shape[1],
        directed=False,
        origin=dict.fromkeys(["features", "labels", "edges", *SPLITS], origin),
    )
