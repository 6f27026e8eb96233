"""Neighbor sampling: grow a subgraph from a batch of targets, a fixed number of neighbors at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from magna_scale.data.store import Store
from magna_scale.errors import InputError, check_choice, check_count
from magna_scale.sampling.drawing import draw, random_state, within_budget
from magna_scale.sampling.numbering import renumber
from magna_scale.sampling.sampler import Sampler
from magna_scale.sampling.subgraph import Subgraph, induced


class NeighborSampler(Sampler):
    """Batches of target nodes with a sample of their neighborhoods.

    Args:
        num_neighbors: How many incoming edges to draw for each new node, hop by hop; -1 takes all.
        batch_size: Target nodes in a batch.
        subgraph_type: induced keeps all edges among the sampled nodes; directional keeps only the
            edges that were drawn, which is cheaper but leaves diffusion fewer paths.
        max_edges: The most edges in a batch. Past it, the nodes with the most edges keep a random sample of them.
    """

    batch_unit = "target nodes"

    def __init__(
        self,
        num_neighbors: Sequence[int] = (5, 3),
        batch_size: int = 1024,
        subgraph_type: str = "induced",
        *,
        max_edges: int = 10_000_000,
    ) -> None:
        if not isinstance(num_neighbors, Sequence) or not num_neighbors:
            raise InputError(f"num_neighbors is {num_neighbors!r}; give one number a hop, such as [5, 3].")
        for fan_out in num_neighbors:
            check_count("An entry of num_neighbors", fan_out, minimum=-1)
        check_count("batch_size", batch_size)
        check_choice("subgraph_type", subgraph_type, ("induced", "directional"))
        check_count("max_edges", max_edges)
        self.num_neighbors = list(num_neighbors)
        self.batch_size = batch_size
        self.subgraph_type = subgraph_type
        self.max_edges = max_edges

    def num_batches(self, targets: np.ndarray) -> int:
        return -(-len(targets) // self.batch_size)

    def epoch(self, store: Store, targets: np.ndarray, key: tuple[int, int]) -> Callable[[int], Subgraph]:
        order = np.random.default_rng(key).permutation(targets)

        def batch(position: int) -> Subgraph:
            seeds = order[position * self.batch_size : (position + 1) * self.batch_size]
            return self.grow(store, seeds, random_state(key, position))

        return batch

    def grow(self, store: Store, seeds: np.ndarray, state: np.ndarray) -> Subgraph:
        n_id, expanded, cut = seeds, 0, 0
        counts: list[np.ndarray] = []
        sources: list[np.ndarray] = []
        edges: list[np.ndarray] = []
        for fan_out in self.num_neighbors:
            frontier, expanded = n_id[expanded:], len(n_id)
            firsts = store.rowptr[frontier]
            degrees = store.rowptr[frontier + 1] - firsts
            wanted = degrees if fan_out < 0 else np.minimum(degrees, min(fan_out, len(store.col)))
            counts.append(within_budget(wanted, self.max_edges - sum(map(len, edges))))
            edges.append(np.empty(counts[-1].sum(), np.int64))
            cut += int(wanted.sum()) - len(edges[-1])
            draw(firsts, degrees, counts[-1], state, edges[-1])
            # Reading all sources at once lets the processor overlap their cache misses.
            sources.append(store.col.take(edges[-1]))
            n_id = renumber(sources[-1], n_id, store.num_nodes)
        if self.subgraph_type == "induced":
            whole = induced(store, n_id, len(seeds), self.max_edges, state)
            return whole._replace(cut=whole.cut + cut)
        rowptr = np.cumsum(np.concatenate([[0], *counts, np.zeros_like(n_id[expanded:])]))
        return Subgraph(n_id, len(seeds), rowptr, np.concatenate(sources), np.concatenate(edges), cut)
