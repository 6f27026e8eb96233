"""Where a conversion keeps arrays: in memory while they are small beside its budget, and otherwise in files."""

import math
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from magna_scale.files import mapped_zeros

LARGEST_BLOCK = 2**23  # bytes. Larger ones are no quicker, since their temporaries leave the cache
BLOCKS_IN_BUDGET = 64
ARRAYS_IN_BUDGET = 16


class Scratch:
    """``folder`` is removed by whoever made it. Without a limit on ``memory``, nothing is written there."""

    def __init__(self, folder: Path = Path(), memory: float = math.inf) -> None:
        self.folder = folder
        self.memory = memory

    def block_rows(self, row_bytes: int) -> int:
        return max(int(min(self.memory / BLOCKS_IN_BUDGET, LARGEST_BLOCK)) // max(row_bytes, 1), 1)

    def split(self, array: np.ndarray) -> Iterator[np.ndarray]:
        """Views of a block of rows each. An empty array gives one."""
        rows = self.block_rows(array[:1].nbytes)
        return (array[start : start + rows] for start in range(0, max(len(array), 1), rows))

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size <= self.memory / ARRAYS_IN_BUDGET:
            return np.zeros(shape, dtype)
        return np.ndarray(shape, dtype, mapped_zeros(self.folder, size))

    def concatenate(self, blocks: Iterable[np.ndarray], dtype: Any, row: tuple[int, ...] = ()) -> np.ndarray:
        """``row`` is the shape of one row."""
        rest = (np.ascontiguousarray(block, dtype) for block in blocks)
        held = [np.empty((0, *row), dtype)]
        size = 0
        for block in rest:
            held.append(block)
            size = size + block.nbytes
            if size > self.memory / ARRAYS_IN_BUDGET:
                with tempfile.TemporaryFile(dir=self.folder) as file:
                    file.writelines(each.data for each in chain(held, rest))
                    file.flush()
                    return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype).reshape(-1, *row)
        return np.concatenate(held)
