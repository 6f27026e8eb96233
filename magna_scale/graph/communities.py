"""Groups of nodes with many edges among them, by label propagation with a limit on a group's size."""

from itertools import product

import numpy as np

from magna_scale.graph.store import Store
from magna_scale.ops.native.jit import kernel
from magna_scale.ops.native.memory import aligned_empty
from magna_scale.progress import progress_bar

NODES_A_CALL = 2**20


def communities(store: Store, max_size: int, passes: int = 4, voters: int = 32) -> np.ndarray:
    """The group of each node, [N] int32, numbered from 0 without gaps. It depends on the edges alone."""
    label = improved(store, np.arange(store.num_nodes, dtype=np.int32), 0, max_size, passes, voters)
    return (np.cumsum(np.bincount(label) > 0, dtype=np.int32) - 1)[label]


def improved(store: Store, groups: np.ndarray, min_size: int, max_size: int, passes: int, voters: int) -> np.ndarray:
    """``groups`` after each node has moved, ``passes`` times, to where most of up to ``voters`` neighbors are."""
    label = aligned_empty(groups.shape, np.int32)
    size = np.bincount(groups).astype(np.int32)
    label[:] = groups
    votes = np.empty(voters, np.uint32)
    tally = np.zeros_like(size)
    with progress_bar("Propagating labels", passes * len(label)) as bar:
        for turn, start in product(range(passes), range(0, len(label), NODES_A_CALL)):
            nodes = start, min(start + NODES_A_CALL, len(label))
            _vote(*nodes, store.rowptr, store.col, label, size, min_size, max_size, turn, votes, tally)
            bar.update(nodes[1] - start)
    return label


@kernel()
def _vote(
    start: int,
    stop: int,
    rowptr: np.ndarray,
    col: np.ndarray,
    label: np.ndarray,
    size: np.ndarray,
    min_size: int,
    max_size: int,
    turn: int,
    votes: np.ndarray,
    tally: np.ndarray,
) -> None:
    for node in range(start, stop):
        degree = rowptr[node + 1] - rowptr[node]
        own = np.int64(label[node])
        if degree == 0 or size[own] <= min_size:
            continue
        count = min(degree, len(votes))
        stride = max(degree // len(votes), 1)
        first = rowptr[node] + (node + turn) % (degree - (count - 1) * stride)
        for i in range(count):
            votes[i] = label[np.uint64(col[np.uint64(first + i * stride)])]
        for i in range(count):
            tally[votes[i]] += 1
        best = own
        highest = np.int64(0)
        for i in range(count):
            group = np.int64(votes[i])
            # The low bits break ties, differently in each pass and without favouring low numbers.
            score = np.int64(tally[votes[i]]) << 16 | (group * (40503 + 9974 * turn) >> 4) & 0xFFFF
            tally[votes[i]] = 0
            if score > highest and (group == own or size[group] < max_size):
                best = group
                highest = score
        size[own] -= 1
        size[best] += 1
        label[node] = best
