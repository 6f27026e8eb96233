"""Turning a reader's graph into the arrays of a store."""

import numpy as np

from magna_scale.data.source import SPLITS, RawGraph
from magna_scale.tasks.multiclass import Multiclass

DIRECTIONS = ("forward", "reverse", "both")  # how the source listed an edge, by its code in the store
ROWS_PER_BLOCK = 1 << 16


def to_arrays(graph: RawGraph, symmetrize: bool) -> dict[str, np.ndarray]:
    splits = {split: np.sort(graph.splits[split]).astype(np.int64) for split in SPLITS}
    return {
        **_topology(graph, symmetrize),
        "features": np.ascontiguousarray(graph.features, np.float32),
        "labels": graph.labels.astype(Multiclass.dtype),
        **splits,
        **_statistics(graph.features, splits["train"]),
        **({} if graph.offsets is None else {"feature_offset": graph.offsets}),
        **_ids(graph.ids),
    }


def _topology(graph: RawGraph, symmetrize: bool) -> dict[str, np.ndarray]:
    """Edges by target, source and type, without duplicates, so the file's row order does not matter."""
    from scipy.sparse import csr_array

    (source, target), types, count = graph.edges.T, graph.edge_types, max(graph.num_edge_types, 1)

    def matrix_of(rows: np.ndarray, columns: np.ndarray) -> csr_array:
        """A column for each node and type."""
        shape = len(graph.features), len(graph.features) * count
        if types is not None:
            columns = columns.astype(np.int32 if shape[1] < 2**31 else np.int64) * count + types
        return csr_array((np.ones(len(rows), bool), (rows, columns)), shape=shape).astype(np.uint8)

    matrix = matrix_of(target, source)
    if symmetrize or not graph.directed:
        matrix = matrix + (matrix.T.tocsr() if types is None else matrix_of(source, target)) * np.uint8(2)
    matrix.sort_indices()
    col, arrays = matrix.indices, {"rowptr": matrix.indptr.astype(np.int64)}
    if types is not None:
        arrays["edge_type"] = (col % count).astype(np.uint16)
        col //= count
    arrays["col"] = col.astype(np.int32, copy=False)
    if graph.directed and symmetrize:
        arrays["direction"] = matrix.data - np.uint8(1)
    return arrays


def _ids(ids: np.ndarray | None) -> dict[str, np.ndarray]:
    if ids is None or ids.dtype != object:
        return {} if ids is None else {"ids": ids}
    texts = [name.encode() for name in ids]
    return {"id_text": np.frombuffer(b"".join(texts), np.uint8), "id_starts": np.cumsum([0, *map(len, texts)])}


def _statistics(features: np.ndarray, train: np.ndarray) -> dict[str, np.ndarray]:
    """Each feature's mean and deviation over the training nodes. A constant one has deviation 1."""
    count = max(len(train), 1)
    blocks = np.array_split(train, -(-count // ROWS_PER_BLOCK))
    mean = np.sum([features[block].sum(axis=0, dtype=np.float64) for block in blocks], axis=0) / count
    squares = np.sum([np.square(features[block] - mean).sum(axis=0) for block in blocks], axis=0)
    std = np.sqrt(squares / count).astype(np.float32)
    std[std == 0] = 1
    return {"feature_mean": mean.astype(np.float32), "feature_std": std}
