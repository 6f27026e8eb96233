"""Features that are mostly 0, as the three CSR arrays of a store. Their columns come in blocks, one for each source."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from magna_scale.errors import InputError
from magna_scale.graph.array_writer import ArrayWriter
from magna_scale.graph.scratch import Scratch

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MOST_COLUMNS = 2**31 - 1
ENTRY = np.dtype([("col", np.int32), ("value", np.float32)])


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
        used = np.empty(0, np.int32)
        for block in np.array_split(nodes, len(self.col) // max(min(sum(self.widths), 2**22), 2**16) + 1):
            used = np.union1d(used, self.rows(block).indices)
        return used


def arrays_of(matrix: "csr_array") -> dict[str, np.ndarray]:
    return {
        "sparse_rowptr": matrix.indptr.astype(np.int64),
        "sparse_col": matrix.indices.astype(np.int32, copy=False),
        "sparse_value": matrix.data,
    }


class SparseBlock(NamedTuple):
    """Some sparse columns of a reader's graph, for the nodes from ``first_row`` on."""

    rowptr: np.ndarray
    col: np.ndarray
    value: np.ndarray
    width: int
    first_row: int = 0

    @classmethod
    def from_blocks(cls, blocks: Iterable["csr_array"], width: int, scratch: Scratch) -> Self:
        counts = [np.zeros(1, np.int64)]

        def entries() -> Iterator[np.ndarray]:
            for block in blocks:
                counts.append(np.diff(block.indptr))
                with np.errstate(over="ignore"):
                    yield np.rec.fromarrays([block.indices, block.data], ENTRY)

        stored = scratch.concatenate(entries(), ENTRY)
        return cls(np.concatenate(counts).cumsum(), stored["col"], stored["value"], width)

    def rows(self, start: int, stop: int) -> "csr_array":
        """Of the nodes from ``start`` up to ``stop``."""
        from scipy.sparse import csr_array

        rowptr = self.rowptr.take(np.arange(start, stop + 1) - self.first_row, mode="clip")
        span = slice(rowptr[0], rowptr[-1])
        return csr_array(
            (self.value[span].copy(), self.col[span].copy(), rowptr - rowptr[0]), (stop - start, self.width)
        )


def write_sparse(
    blocks: list[SparseBlock], train: np.ndarray, visible: np.ndarray, scratch: Scratch, out: ArrayWriter
) -> None:
    """A block's scale is the root mean square of its entries in the ``train`` rows, or else in the ``visible`` [N]."""
    from scipy.sparse import csr_array

    first_columns = np.cumsum([0, *(block.width for block in blocks)])
    if first_columns[-1] > MOST_COLUMNS:
        raise InputError(f"There are over {MOST_COLUMNS:,} sparse features; leave some out.")
    work = np.ones(len(visible), np.int64)
    for block in blocks:
        work[block.first_row :][: len(block.rowptr) - 1] += np.diff(block.rowptr)
    starts = np.flatnonzero(np.diff(work.cumsum() // scratch.block_rows(ENTRY.itemsize), prepend=-1))
    is_train = np.zeros(len(visible), bool)
    is_train[train] = True
    sums = np.zeros((len(blocks), 2, 2))  # of the squares and of ones, in the training rows and in the visible ones
    written = 0
    out.append("sparse_rowptr", np.zeros(1, np.int64))
    for start, stop in pairwise([*starts, len(visible)]):
        found = [(np.empty(0, np.float32), np.empty(0, np.int32), np.empty(0, np.int32))]
        for place, block in enumerate(blocks):
            if block.first_row < stop and start < block.first_row + len(block.rowptr):
                entries = _checked(block.rows(start, stop), start)
                found.append((entries.data, entries.row, first_columns[place] + entries.col))
                for kind, counted in enumerate([is_train, visible]):
                    values = entries.data[counted[start + entries.row]]
                    sums[place, kind] += np.square(values, dtype=np.float64).sum(), len(values)
        data, *coordinates = map(np.concatenate, zip(*found, strict=True))
        arrays = arrays_of(csr_array((data, coordinates), (stop - start, first_columns[-1])))
        arrays["sparse_rowptr"] = written + arrays["sparse_rowptr"][1:]
        written += len(data)
        for name, array in arrays.items():
            out.append(name, array)
    squares, counts = np.where(sums[:, 0, 1:] > 0, sums[:, 0], sums[:, 1]).T
    out.append("sparse_scale", np.where(counts, np.sqrt(squares / counts.clip(min=1)), 1).astype(np.float32))


def _checked(matrix: "csr_array", first_row: int) -> Any:
    """Its entries, each once and none of them 0."""
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    entries = matrix.tocoo()
    if not np.isfinite(entries.data).all():
        entry = np.isfinite(entries.data).argmin()
        place = f"row {first_row + entries.row[entry] + 1}, column {entries.col[entry] + 1}"
        raise InputError(f"The sparse feature in {place} is NaN or infinite. Correct it.")
    return entries
