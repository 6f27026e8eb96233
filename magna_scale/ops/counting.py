"""Counting each node's incoming edges: in all, by relation, and in soft bins of their features."""

from typing import NamedTuple

import numpy as np

from magna_scale.ops.native.jit import kernel

TOTALS = 3  # the first columns: edges, self-loops, and edges that repeat a neighbor


class Bins(NamedTuple):
    """Which column each edge counts in. R counts the relations, and D the features of an edge."""

    relation_column: np.ndarray  # [R], or −1 for a relation that has none
    first_bin: np.ndarray  # [R], the column of the relation's first bin
    knot_starts: np.ndarray  # [D + 1], where each feature's knots begin
    knots: np.ndarray  # the middle of each bin, rising within a feature

    @property
    def width(self) -> int:
        return max(TOTALS, int(self.relation_column.max()) + 1, int(self.first_bin.max()) + len(self.knots))


def log_counts(
    bins: Bins, rowptr: np.ndarray, col: np.ndarray, first: int, relations: np.ndarray | None, rows: np.ndarray | None
) -> np.ndarray:
    """[n, bins.width] for the nodes from ``first`` on. ``rowptr`` counts from their first edge, and sources are sorted.

    An edge is shared between the two bins around each of its features, which are ``rows`` [E, D].
    """
    counts = np.zeros((len(rowptr) - 1, bins.width), np.float64)
    relations = np.empty(0, np.int64) if relations is None else relations
    rows = np.empty((0, 0), np.float32) if rows is None else np.ascontiguousarray(rows, np.float32)
    _count(np.array(rowptr, np.int64), np.array(col, np.int32), first, relations, rows, *bins, counts)
    return np.log1p(counts).astype(np.float32)


@kernel()
def _count(
    rowptr: np.ndarray,
    col: np.ndarray,
    first: int,
    relations: np.ndarray,
    rows: np.ndarray,
    relation_column: np.ndarray,
    first_bin: np.ndarray,
    knot_starts: np.ndarray,
    knots: np.ndarray,
    counts: np.ndarray,
) -> None:
    for node in range(len(counts)):
        own = counts[node]
        own[0] = rowptr[node + 1] - rowptr[node]
        for edge in range(rowptr[node], rowptr[node + 1]):
            if col[edge] == first + node:
                own[1] += 1
            if edge > rowptr[node] and col[edge] == col[edge - 1]:
                own[2] += 1
            relation = relations[edge] if len(relations) else 0
            if relation_column[relation] >= 0:
                own[relation_column[relation]] += 1
            for feature in range(rows.shape[1]):
                lower = knot_starts[feature]
                last = knot_starts[feature + 1] - 1
                if last <= lower:
                    continue
                value = rows[edge, feature]
                while lower + 1 < last and knots[lower + 1] <= value:
                    lower += 1
                share = min(max((value - knots[lower]) / (knots[lower + 1] - knots[lower]), 0.0), 1.0)
                own[first_bin[relation] + lower] += 1 - share
                own[first_bin[relation] + lower + 1] += share
