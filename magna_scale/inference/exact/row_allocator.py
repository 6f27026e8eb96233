"""Where exact inference keeps its rows: in memory, or in files that leave nothing behind."""

import math
import mmap
from pathlib import Path

import torch
from torch import Tensor

from magna_scale.files import mapped_zeros, writing
from magna_scale.ops.native.memory import empty_tensor

REMEDY = "Set data.scratch_dir to a writable folder on a disk with room, or raise data.memory_gb."


class RowAllocator:
    """Makes tensors on ``device``, or, given a ``folder``, in files there."""

    def __init__(self, dtype: torch.dtype, device: torch.device, folder: Path | None = None) -> None:
        self.dtype = dtype
        self.device = device
        self.folder = folder
        self._maps: list[mmap.mmap] = []

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        size = math.prod(shape) * dtype.itemsize
        if self.device.type != "cpu" or size == 0:
            return torch.empty(shape, dtype=dtype, device=self.device)
        if self.folder is None:
            return empty_tensor(shape, dtype)
        with writing(self.folder / "scratch", REMEDY):
            self._maps.append(mapped_zeros(self.folder, size))
        return torch.frombuffer(self._maps[-1], dtype=dtype).view(shape)

    def release(self) -> None:
        """Give up the files' pages that were touched. Their contents stay, and the system writes them out."""
        for mapping in self._maps:
            mapping.madvise(mmap.MADV_DONTNEED)
