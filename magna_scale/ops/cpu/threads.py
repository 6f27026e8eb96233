"""Dividing a graph's rows among as many threads as torch uses.

One thread sums each row, in the order of its edges, so results do not depend on the thread count.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numba
import numpy as np
import torch

from magna_scale.errors import InputError
from magna_scale.ops.native.jit import kernel

ROW_COST = 4  # starting and storing a row takes about as long as this many edges

# Numba's fallback threading layer aborts the process if two threads launch kernels at once.
_launching = threading.RLock()
_openmp_owner: int | None = None  # the process that started numba's OpenMP threads


@contextmanager
def row_shares(rowptr: np.ndarray) -> Iterator[np.ndarray]:
    """Match numba's threads to torch's, and yield the first row of each thread's share, then N."""
    global _openmp_owner
    if _openmp_owner not in (None, os.getpid()):
        raise InputError(
            "This process was forked from one that had run MAGNA's CPU kernels, and their OpenMP threads do not "
            "survive a fork. Run no network before forking, or start processes with spawn, as strategy ddp_spawn does."
        )
    threads = torch.get_num_threads()
    with _launching:
        previous = numba.get_num_threads()
        if _openmp_owner is None and numba.threading_layer() == "omp":
            _openmp_owner = os.getpid()
        if torch.get_num_threads() != threads:  # starting numba resets the OpenMP pool that both use
            torch.set_num_threads(threads)
        threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(threads)
        try:
            yield split_rows(rowptr, threads)
        finally:
            numba.set_num_threads(previous)


@kernel()
def split_rows(rowptr: np.ndarray, shares: int) -> np.ndarray:
    """Bounds of ``shares`` runs of rows that cost about the same."""
    num_rows = len(rowptr) - 1
    total = rowptr[num_rows] + ROW_COST * num_rows
    bounds = np.zeros(shares + 1, np.int64)
    for share in range(1, shares + 1):
        low = bounds[share - 1]
        high = num_rows
        while low < high:
            middle = (low + high) // 2
            if (rowptr[middle] + ROW_COST * middle) * shares < total * share:
                low = middle + 1
            else:
                high = middle
        bounds[share] = low
    return bounds
