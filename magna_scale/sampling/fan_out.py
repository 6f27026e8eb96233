"""Growing a batch from its seeds, a fixed number of neighbors at a time."""

from collections.abc import Sequence

import numpy as np

from magna_scale.errors import InputError, check_count
from magna_scale.graph.store import Store
from magna_scale.sampling.drawing import draw, within_budget
from magna_scale.sampling.numbering import renumber
from magna_scale.sampling.subgraph import Subgraph, induced


def check_fan_outs(num_neighbors: Sequence[int]) -> None:
    if not isinstance(num_neighbors, Sequence) or not num_neighbors:
        raise InputError(f"num_neighbors is {num_neighbors!r}; give one number a hop, such as [5, 3].")
    for count in num_neighbors:
        check_count("An entry of num_neighbors", count, minimum=-1)


def fan_out(
    store: Store, n_id: np.ndarray, num_seeds: int, num_neighbors: Sequence[int], budget: int, state: np.ndarray
) -> Subgraph:
    """``n_id`` and the nodes that it gains, with the drawn edges. The seeds draw first, and then each new node."""
    drawing = slice(0, num_seeds)
    cut = 0
    drawn: list[tuple[slice, np.ndarray]] = []
    sources: list[np.ndarray] = []
    edges: list[np.ndarray] = []
    for most in num_neighbors:
        frontier = n_id[drawing]
        known = len(n_id)
        store.request(store.rowptr, frontier, 2)
        firsts = store.rowptr[frontier]
        degrees = store.rowptr[frontier + 1] - firsts
        wanted = degrees if most < 0 else np.minimum(degrees, min(most, len(store.col)))
        counts = within_budget(wanted, budget - sum(map(len, edges)))
        drawn.append((drawing, counts))
        edges.append(np.empty(counts.sum(), np.int64))
        cut += int(wanted.sum()) - len(edges[-1])
        draw(firsts, degrees, counts, state, edges[-1])
        store.request(store.col, edges[-1])
        # Reading all sources at once lets the processor overlap their cache misses.
        sources.append(store.col.take(edges[-1]))
        n_id = renumber(sources[-1], n_id, store.num_nodes)
        drawing = slice(known, len(n_id))
    rowptr = np.zeros(len(n_id) + 1, np.int64)
    for rows, counts in drawn:
        rowptr[1:][rows] = counts
    return Subgraph(n_id, num_seeds, rowptr.cumsum(), np.concatenate(sources), np.concatenate(edges), cut)


def with_all_edges(store: Store, drawn: Subgraph, budget: int, state: np.ndarray) -> Subgraph:
    whole = induced(store, drawn.n_id, drawn.num_seeds, budget, state)
    return whole._replace(cut=whole.cut + drawn.cut)
