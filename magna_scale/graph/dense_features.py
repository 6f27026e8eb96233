"""The dense features of a store. With node types, each node has only the columns of its own type."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from magna_scale.graph.schema import NodeType

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class DenseFeatures:
    """The array ``features`` is a matrix of all columns; or, beside ``feature_rowptr``, the nodes' rows end to end."""

    def __init__(self, arrays: Mapping[str, np.ndarray], node_types: list[NodeType]) -> None:
        self.values = arrays["features"]
        self.rowptr = arrays.get("feature_rowptr")
        self.node_type = arrays.get("node_type")
        self.widths = np.array([each["num_dense"] for each in node_types] or self.values.shape[1:])
        self.first_columns = np.array([*accumulate(self.widths, initial=0)])

    def rows(self, nodes: np.ndarray, offsets: np.ndarray | None = None) -> np.ndarray:
        """[len(nodes), D], with 0 in other types' columns. With ``offsets``, they are added in float64."""
        out = np.zeros((len(nodes), self.first_columns[-1]), np.float32 if offsets is None else np.float64)
        for places, columns, values in self._by_type(nodes, offsets):
            out[places, columns] = values
        return out

    def entries(self, nodes: np.ndarray, offsets: np.ndarray | None, listed: np.ndarray) -> "csr_array":
        """The same without the zeros, but for those of a node's own columns that ``listed`` [D] marks."""
        from scipy.sparse import csr_array

        found = [(np.empty(0, np.float32), np.empty(0, np.int32), np.empty(0, np.int32))]
        for places, columns, values in self._by_type(nodes, offsets):
            rows, within = ((values != 0) | listed[columns]).nonzero()
            found.append((values[rows, within], places[rows], columns.start + within))
        data, *coordinates = map(np.concatenate, zip(*found, strict=True))
        return csr_array((data, coordinates), (len(nodes), self.first_columns[-1]))

    def arrays(self, nodes: np.ndarray) -> dict[str, np.ndarray]:
        """Those of a store of these nodes."""
        if self.rowptr is None:
            return {"features": self.values[nodes]}
        firsts, counts = self.extents(nodes)
        rowptr = np.append(0, counts.cumsum())
        return {
            "features": self.values[np.arange(rowptr[-1]) + np.repeat(firsts - rowptr[:-1], counts)],
            "feature_rowptr": rowptr,
        }

    def extents(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each node's features start in the first axis of the array, and how far they go."""
        if self.rowptr is None:
            return nodes, np.array(1)
        return self.rowptr[nodes], self.rowptr[nodes + 1] - self.rowptr[nodes]

    def matrices(self) -> Iterator[tuple[np.ndarray, slice]]:
        """For each type, a view of its nodes' features, and their columns. The nodes must be in order of type."""
        types = np.arange(len(self.widths) + 1, dtype=np.uint8)
        starts = [0, len(self.values)] if self.node_type is None else self.node_type.searchsorted(types)
        for place, width in enumerate(self.widths):
            first, stop = starts[place : place + 2]
            columns = slice(*self.first_columns[place : place + 2])
            if self.rowptr is None:
                yield self.values[first:stop, columns], columns
            else:
                yield self.values[self.rowptr[first] : self.rowptr[stop]].reshape(stop - first, width), columns

    def _by_type(self, nodes: np.ndarray, offsets: np.ndarray | None) -> Iterator[tuple[np.ndarray, slice, np.ndarray]]:
        """Places in ``nodes``, their columns, and their values."""
        types = np.zeros(len(nodes), np.uint8) if self.node_type is None else self.node_type[nodes]
        for place in np.flatnonzero(np.bincount(types, minlength=len(self.widths)) * self.widths):
            places = np.flatnonzero(types == place)
            columns = slice(*self.first_columns[place : place + 2])
            if self.rowptr is None:
                values = self.values[nodes[places], columns]
            else:
                values = sliding_window_view(self.values, self.widths[place])[self.rowptr[nodes[places]]]
            yield (
                places,
                columns,
                values.astype(np.float32, copy=False) if offsets is None else values + offsets[columns],
            )
