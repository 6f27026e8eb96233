"""A position in the graph for each node: its row of the adjacency's leading singular vectors.

Such vectors mean nothing in another graph, so the checkpoint keeps them under the nodes' ids.
"""

from typing import TYPE_CHECKING, TypedDict

import numpy as np

from magna_scale.errors import InputError
from magna_scale.graph.store import Store
from magna_scale.nn.derived import edges_checksum

if TYPE_CHECKING:
    from scipy.sparse import csr_array

POWER_ITERATIONS = 5
LENGTH = 4.0  # of a position
SPREADS = 3  # how many edges away from a known node a new one may be
LEAST_AGREEMENT = 0.5  # as a share of the training graph's


class Positions(TypedDict):
    """As a checkpoint keeps them."""

    keys: bytes  # int64, for each node
    vectors: bytes  # float16, [nodes, len(signs)]
    signs: tuple[int, ...]  # −1 for a vector in which neighbors are opposed
    agreement: float  # of the nodes' positions with their neighbors'
    edges: int  # the checksum of the training graph's


def positions_bytes(store: Store, width: int) -> int:
    """The memory that fitting them takes."""
    return 24 * len(store.col) + 20 * store.num_nodes * (width + 10)


def fit_positions(store: Store, keys: np.ndarray, width: int) -> Positions:
    """Degrees are raised by their mean, or each small component would take a vector for itself."""
    from scipy.sparse import diags_array
    from sklearn.utils.extmath import randomized_svd

    adjacency = _adjacency(store)
    degrees = adjacency.sum(axis=1)
    weights = diags_array((degrees + max(degrees.mean(), 1)) ** -0.5, dtype=np.float32)
    normalized = weights @ adjacency @ weights
    basis = randomized_svd(normalized, width, n_iter=POWER_ITERATIONS, random_state=0)[0]
    # Between two kinds of node, each singular value belongs to a vector that neighbors share and one that they oppose.
    values, rotation = np.linalg.eigh(basis.T @ (normalized @ basis))
    signs = np.where(values < 0, -1, 1)
    vectors = _unit_rows(basis @ rotation * np.abs(values) * (degrees > 0)[:, None]).astype(np.float16)
    return Positions(
        keys=keys.tobytes(),
        vectors=vectors.tobytes(),
        signs=tuple(signs.tolist()),
        agreement=_agreement(adjacency, vectors.astype(np.float32), signs),
        edges=edges_checksum(store.rowptr),
    )


def vectors_of(positions: Positions) -> np.ndarray:
    return np.frombuffer(positions["vectors"], np.float16).reshape(-1, len(positions["signs"]))


def place_nodes(store: Store, keys: np.ndarray, positions: Positions) -> np.ndarray:
    """[N, width]. A node that training did not know takes the mean of its neighbors."""
    trained = np.frombuffer(positions["keys"], np.int64)
    order = trained.argsort()
    rows = order[trained.searchsorted(keys, sorter=order).clip(max=len(order) - 1)]
    vectors = vectors_of(positions)[rows].astype(np.float32) * (trained[rows] == keys)[:, None]
    adjacency = _adjacency(store)
    signs = np.array(positions["signs"])
    if not vectors.any() or _agreement(adjacency, vectors, signs) < LEAST_AGREEMENT * positions["agreement"]:
        raise InputError(
            f"The checkpoint takes each node's position in the training graph, and {store.title} is not that graph "
            "or a later state of it. Keep the nodes' ids or row numbers, or train with data.positions 0."
        )
    for _ in range(SPREADS):
        unplaced = np.flatnonzero(~vectors.any(axis=1))
        vectors[unplaced] = _unit_rows(adjacency[unplaced] @ vectors * signs)
    return vectors


def _adjacency(store: Store) -> "csr_array":
    from scipy.sparse import csr_array

    shape = store.num_nodes, store.num_nodes
    matrix = csr_array((np.ones(len(store.col), np.float32), store.col.copy(), store.rowptr.copy()), shape)
    return matrix if store.symmetric else matrix + matrix.T


def _unit_rows(rows: np.ndarray) -> np.ndarray:
    return LENGTH * rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)


def _agreement(adjacency: "csr_array", vectors: np.ndarray, signs: np.ndarray) -> float:
    """The mean cosine of a position with the sum of its neighbors'. It is near 0 if the ids name other nodes."""
    cosines = (_unit_rows(adjacency @ vectors * signs) * vectors).sum(axis=1) / LENGTH**2
    return float(cosines[cosines != 0].mean()) if cosines.any() else np.inf if vectors.any() else 0.0
