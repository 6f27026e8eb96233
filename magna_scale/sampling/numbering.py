"""Finding a node's place in a batch, in memory that follows the batch's size and not the graph's.

A table holds 1 + the place of each node of ``n_id``, and 0 elsewhere. It is a hash table with linear probing, or
has a slot for every node of the graph where that is hardly larger.
"""

import numpy as np

from magna_scale.ops.native.jit import kernel
from magna_scale.ops.native.memory import prefetch

LOOKAHEAD = 16


def place_table(n_id: np.ndarray, capacity: int, num_nodes: int) -> np.ndarray:
    """The table of ``n_id``, with room for ``capacity`` nodes in all."""
    slots = 1 << (4 * capacity).bit_length()
    table = np.zeros(num_nodes if num_nodes <= 4 * slots else slots, np.int32)
    _enter(n_id.astype(np.int32), table, np.empty_like(n_id), 0, num_nodes)
    return table


def renumber(sources: np.ndarray, n_id: np.ndarray, num_nodes: int) -> np.ndarray:
    """Replace ``sources`` by their places, and return ``n_id`` followed by the nodes that are new to it."""
    grown = np.empty(min(len(n_id) + len(sources), num_nodes), np.int64)
    grown[: len(n_id)] = n_id
    return grown[: _enter(sources, place_table(n_id, len(grown), num_nodes), grown, len(n_id), num_nodes)]


@kernel(inline="always")
def slot_of(node: int, table: np.ndarray, n_id: np.ndarray, num_nodes: int) -> np.uint64:
    """Where the table holds ``node``, or else the empty slot that would."""
    slot = np.uint64(node)
    if len(table) < num_nodes:
        last = np.uint64(len(table) - 1)
        slot = (slot * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) & last
        while table[slot] and n_id[np.uint64(table[slot] - 1)] != node:
            slot = (slot + np.uint64(1)) & last
    return slot


@kernel()
def _enter(nodes: np.ndarray, table: np.ndarray, n_id: np.ndarray, count: int, num_nodes: int) -> int:
    for i in range(len(nodes)):
        if len(table) == num_nodes:
            prefetch(table, nodes[min(i + LOOKAHEAD, len(nodes) - 1)])
        slot = slot_of(nodes[i], table, n_id, num_nodes)
        if table[slot] == 0:
            n_id[count] = nodes[i]
            count += 1
            table[slot] = count
        nodes[i] = table[slot] - 1
    return count
