"""Full-batch training."""

from collections.abc import Callable

import numpy as np

from magna_scale.graph.store import Store
from magna_scale.sampling.drawing import random_state
from magna_scale.sampling.sampler import Sampler
from magna_scale.sampling.subgraph import Subgraph, induced, seed_mask, seeds_first


class FullGraphSampler(Sampler):
    """One batch an epoch, which holds the whole graph."""

    constant = True

    def num_batches(self, seeds: np.ndarray) -> int:
        return 1

    def epoch(self, store: Store, seeds: np.ndarray, key: tuple[int, int]) -> Callable[[int], Subgraph]:
        nodes = seeds_first(np.arange(store.num_nodes), seed_mask(store, seeds))
        return lambda position: induced(store, *nodes, len(store.col), random_state(key, position))
