"""Two measures of an attention matrix: how far it is from uniform, and its spectrum."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, connected_components

SPECTRUM_NODES = 500  # the eigenvalues need a dense matrix, and time that grows with the cube of its size


def discrepancy(attention: csr_array) -> np.ndarray:
    """‖A[i, :] − uniform‖ ÷ degree, for each node that has two or more edges to choose from."""
    degree = np.diff(attention.indptr)
    gaps = attention.data - np.repeat(1 / degree.clip(min=1).astype(attention.dtype), degree)
    squares = csr_array((np.square(gaps, out=gaps), attention.indices, attention.indptr), attention.shape).sum(axis=1)
    return np.sqrt(squares[degree > 1]) / degree[degree > 1].astype(attention.dtype)


def spectrum_nodes(attention: csr_array) -> np.ndarray:
    """All nodes of a small graph; otherwise those nearest to a node of median degree in the largest component."""
    if attention.shape[0] <= SPECTRUM_NODES:
        return np.arange(attention.shape[0])
    component = connected_components(attention, directed=False)[1]
    (members,) = (component == np.bincount(component).argmax()).nonzero()
    start = members[np.diff(attention.indptr)[members].argsort(kind="stable")[len(members) // 2]]
    return breadth_first_order(attention, start, directed=False, return_predecessors=False)[:SPECTRUM_NODES]


def eigenvalues(attention: csr_array, nodes: np.ndarray) -> np.ndarray:
    """Of the attention among ``nodes``, whose rows are scaled to sum to one again. They can be complex."""
    matrix = attention[nodes][:, nodes].toarray().astype(np.float64)
    sums = matrix.sum(axis=1, keepdims=True)
    return np.linalg.eigvals(matrix / np.where(sums > 0, sums, 1))


def after_diffusion(values: np.ndarray, hops: int, alpha: float) -> np.ndarray:
    """The diffusion matrix is a polynomial in A, so its eigenvalues are that polynomial of A's."""
    diffused = np.ones_like(values)
    for _ in range(hops):
        diffused = (1 - alpha) * values * diffused + alpha
    return diffused
