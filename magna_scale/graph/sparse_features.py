"""Features that are mostly 0, as the three CSR arrays of a store. Their columns come in blocks, one for each source."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from magna_scale.graph.array_writer import ArrayWriter
from magna_scale.graph.source import RawGraph, visible_nodes

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MOST_COLUMNS = 2**31 - 1


class SparseFeatures(NamedTuple):
    rowptr: np.ndarray  # [N + 1] int64
    col: np.ndarray  # int32
    value: np.ndarray  # float32
    widths: Sequence[int]  # of the blocks

    def rows(self, nodes: np.ndarray) -> "csr_array":
        from scipy.sparse import csr_array

        firsts = self.rowptr[nodes]
        counts = self.rowptr[nodes + 1] - firsts
        rowptr = np.append(0, counts.cumsum())
        entries = np.arange(rowptr[-1]) + np.repeat(firsts - rowptr[:-1], counts)
        return csr_array((self.value[entries], self.col[entries], rowptr), (len(nodes), sum(self.widths)))

    def used_columns(self, nodes: np.ndarray) -> np.ndarray:
        """Those in which any of ``nodes`` has an entry."""
        blocks = np.array_split(nodes, len(self.col) // 2**22 + 1)
        return np.unique(np.concatenate([np.unique(self.rows(block).indices) for block in blocks]))


def arrays_of(matrix: "csr_array") -> dict[str, np.ndarray]:
    return {
        "sparse_rowptr": matrix.indptr.astype(np.int64),
        "sparse_col": matrix.indices.astype(np.int32, copy=False),
        "sparse_value": matrix.data,
    }


def write_sparse(graph: RawGraph, out: ArrayWriter) -> None:
    """A block's scale is the root mean square of its entries in the training rows, or else in all visible ones."""
    from scipy.sparse import hstack

    if sum(block.shape[1] for block in graph.sparse) > MOST_COLUMNS:
        raise graph.refusal("features", f"there are over {MOST_COLUMNS:,} sparse features")
    with np.errstate(over="ignore"):
        blocks = [block.astype(np.float32) for block in graph.sparse]
        scales = []
    visible = visible_nodes(graph.features.shape[0], graph.splits, graph.later)
    for block in blocks:
        block.sum_duplicates()
        block.eliminate_zeros()
        for entry in (~np.isfinite(block.data)).nonzero()[0][:1]:
            place = f"row {block.indptr.searchsorted(entry, 'right')}, column {block.indices[entry] + 1}"
            raise graph.refusal("features", f"the sparse feature in {place} is NaN or infinite")
        values = block[out.array("train")].data
        if not len(values):
            values = block.data[visible.repeat(np.diff(block.indptr))]
        scales.append(np.sqrt(np.square(values, dtype=np.float64).mean()) if len(values) else 1)
    for name, array in arrays_of(hstack(blocks, format="csr")).items():
        out.append(name, array)
    out.append("sparse_scale", np.array(scales, np.float32))
