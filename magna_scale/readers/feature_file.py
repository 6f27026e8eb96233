"""Features from a ``.npy`` file, and a named dataset that has them in the place of its own."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from magna_scale.errors import InputError
from magna_scale.graph.scratch import Scratch
from magna_scale.graph.source import RawGraph, Source, file_signature


def open_matrix(file: Path) -> np.ndarray:
    remedy = "Save one array of numbers, nodes × features, with numpy.save."
    try:
        array = np.lib.format.open_memmap(file, "r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{file} cannot be read ({error}). {remedy}") from error
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        raise InputError(f"{file} holds {array.dtype} of shape {list(array.shape)}. {remedy}")
    return array


@dataclass
class WithFeatureFile:
    """In a graph with node types, the file has a row for each node of the labelled type."""

    source: Source
    file: Path

    @property
    def name(self) -> str:
        return self.source.name

    def download(self) -> None:
        open_matrix(self.file)  # before a long download
        self.source.download()

    def signature(self) -> list[object]:
        return [*self.source.signature(), file_signature([self.file]), str(self.file)]

    def read(self, scratch: Scratch) -> RawGraph:
        graph = self.source.read(scratch)
        matrix = open_matrix(self.file)
        total = graph.features.shape[0]
        count = total if graph.node_type is None else int(np.count_nonzero(graph.node_type == 0))
        if len(matrix) != count:
            nodes = f"{graph.node_types[0]['name']} nodes" if graph.node_types else "nodes"
            raise InputError(
                f"{self.file} has {len(matrix):,} rows; save one for each of the {count:,} {nodes} of {self.name}, "
                "in their order."
            )
        graph.drop_features()
        if graph.node_type is None:
            graph.features = matrix
        else:
            graph.node_types[0]["num_dense"] = matrix.shape[1]
            graph.typed_features = [matrix, np.empty((total - count, 0), np.float32)]
        graph.feature_file = self.file.name
        graph.origin["features"] = str(self.file)
        return graph
