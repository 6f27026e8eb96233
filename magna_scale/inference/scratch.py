"""Where exact inference keeps its rows: in memory, or in files that leave nothing behind."""

import math
import mmap
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from magna_scale.errors import InputError
from magna_scale.files import writing
from magna_scale.native.memory import empty_tensor

REMEDY = "Set data.scratch_dir to a writable folder on a disk with room, or raise data.memory_gb."


def check_space(folder: Path, needed: int) -> None:
    with writing(folder / "scratch", REMEDY):
        tempfile.TemporaryFile(dir=folder).close()
    if (free := shutil.disk_usage(folder).free) < needed:
        raise InputError(
            f"Exact evaluation needs {needed / 1e9:.3g} GB in {folder}, which has {free / 1e9:.3g}. {REMEDY}"
        )


def _reserve(file: IO[bytes], size: int) -> None:
    """Take the space now. A full disk would otherwise show as SIGBUS, when the mapped file is written."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
        return
    for start in range(0, size, 2**24):  # on macOS
        file.write(bytes(min(2**24, size - start)))
    file.flush()


class RowAllocator:
    """Makes tensors of one dtype on ``device``, or, given a ``folder``, in files there."""

    def __init__(self, dtype: torch.dtype, device: torch.device, folder: Path | None = None) -> None:
        self.dtype, self.device, self.folder = dtype, device, folder
        self._maps: list[mmap.mmap] = []

    def empty(self, *shape: int) -> Tensor:
        size = math.prod(shape) * self.dtype.itemsize
        if self.device.type != "cpu" or size == 0:
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        if self.folder is None:
            return empty_tensor(shape, self.dtype)
        with writing(self.folder / "scratch", REMEDY), tempfile.TemporaryFile(dir=self.folder) as file:
            _reserve(file, size)
            self._maps.append(mmap.mmap(file.fileno(), size))
        return torch.frombuffer(self._maps[-1], dtype=self.dtype).view(shape)

    def release(self) -> None:
        """Give up the files' pages that were touched. Their contents stay, and the system writes them out."""
        for mapping in self._maps:
            mapping.madvise(mmap.MADV_DONTNEED)
