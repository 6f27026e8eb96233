"""Drawing edges at random, and sharing a budget of them among nodes."""

import numpy as np

from magna_scale.ops.native.jit import kernel


def random_state(key: tuple[int, int], position: int) -> np.ndarray:
    """The state of one batch's generator."""
    return np.random.SeedSequence(key, spawn_key=[position]).generate_state(1, np.uint64)


def within_budget(counts: np.ndarray, budget: int) -> np.ndarray:
    """``counts`` with the highest lowered until they sum to at most ``budget``. Earlier entries get any remainder."""
    if counts.sum() <= budget:
        return counts
    fits = 0
    exceeds = counts.max()
    while exceeds - fits > 1:
        level = (fits + exceeds) // 2
        fits, exceeds = (level, exceeds) if np.minimum(counts, level).sum() <= budget else (fits, level)
    lowered = np.minimum(counts, fits)
    lowered[np.flatnonzero(counts > fits)[: budget - lowered.sum()]] += 1
    return lowered


@kernel()
def draw(firsts: np.ndarray, degrees: np.ndarray, counts: np.ndarray, state: np.ndarray, edges: np.ndarray) -> None:
    """Fill ``edges`` with ``counts[i]`` of the ``degrees[i]`` numbers from ``firsts[i]``. Each set is as likely."""
    end = 0
    for i in range(len(firsts)):
        first = firsts[i]
        degree = degrees[i]
        count = counts[i]
        start = end
        if count < degree and count * count < 16 * degree:
            # Floyd's algorithm: count² comparisons, however many edges the node has.
            for limit in range(degree - count, degree):
                edge = first + below(limit + 1, state)
                taken = False
                for earlier in range(np.uint64(start), np.uint64(end)):
                    taken |= edges[earlier] == edge
                edges[end] = first + limit if taken else edge
                end += 1
        else:
            # Selection sampling: one pass over the node's edges.
            for offset in range(degree):
                wanted = start + count - end
                left = degree - offset
                if wanted == left or below(left, state) < wanted:
                    edges[end] = first + offset
                    end += 1


@kernel(inline="always")
def below(limit: int, state: np.ndarray) -> int:
    """A uniform integer in [0, limit), from the SplitMix64 generator whose state is ``state[0]``."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = state[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return int(np.int64(bits >> np.uint64(12)) * 2.0**-52 * limit)
