"""Reading scattered rows of a mapped file that the page cache cannot hold.

Left alone, the kernel reads each page only when it is touched, along with many around it that are of no use.
"""

import mmap

import numpy as np
from numba import types

from magna_scale.ops.native.jit import kernel
from magna_scale.ops.native.memory import machine_bytes

LONGEST_REQUEST = 2**17  # Linux cuts a request to the device's read-ahead, which is this by default
_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


def exceeds_cache(size: int) -> bool:
    return size > machine_bytes() / 2


def advise_random(array: np.memmap) -> None:
    """Have the kernel read only the pages that are touched or requested through this mapping."""
    assert isinstance(array.base, mmap.mmap)
    array.base.madvise(mmap.MADV_RANDOM)


def request(array: np.ndarray, firsts: np.ndarray, counts: np.ndarray | int = 1) -> None:
    """Have the disk start on ``counts`` rows from each of ``firsts``, all at once and in the file's order."""
    starts, stops = page_ranges(array.ctypes.data, array.strides[0] if array.size else 0, firsts, counts)
    _will_need(starts, stops, mmap.MADV_WILLNEED)


def page_ranges(
    address: int, row_bytes: int, firsts: np.ndarray, counts: np.ndarray | int
) -> tuple[np.ndarray, np.ndarray]:
    """The addresses at which runs of whole pages start and stop, in rising order, with none touching the next."""
    starts = address + firsts.astype(np.int64) * row_bytes
    stops = starts + np.multiply(counts, row_bytes, dtype=np.int64)
    filled = stops > starts
    starts = np.sort(starts[filled]) & -mmap.PAGESIZE
    stops = -(-np.sort(stops[filled]) & -mmap.PAGESIZE)
    apart = np.ones(len(starts) + 1, bool)
    apart[1:-1] = starts[1:] > stops[:-1]
    return starts[apart[:-1]], stops[apart[1:]]


@kernel()
def _will_need(starts: np.ndarray, stops: np.ndarray, advice: int) -> None:
    for run in range(len(starts)):
        for start in range(starts[run], stops[run], LONGEST_REQUEST):
            _madvise(start, min(stops[run] - start, LONGEST_REQUEST), advice)
