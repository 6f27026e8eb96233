"""The arrays of an ``.npz`` file, a block of rows at a time. NumPy would inflate a whole array into memory."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from magna_scale.errors import InputError
from magna_scale.graph.scratch import Scratch


class Member:
    """One array of the archive at ``path``. ``remedy`` ends the message about a damaged one."""

    def __init__(self, path: Path, name: str, scratch: Scratch, remedy: str, floats: bool) -> None:
        self.path = path
        self.name = name
        self.scratch = scratch
        self.remedy = remedy
        with self._opened() as file:
            short = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
            self.shape, self.by_column, self.dtype = read(file)
            self._start = file.tell()
            if self.dtype.kind not in ("iuf" if floats else "iu"):
                raise ValueError(f"{name} holds {self.dtype}, and not {'numbers' if floats else 'integers'}")

    def rows(self) -> Iterator[np.ndarray]:
        """Of a vector, or of a matrix."""
        width = math.prod(self.shape[1:])
        if self.by_column and width > 1:
            whole = self.scratch.concatenate(self._numbers(0, math.prod(self.shape)), self.dtype)
            return self.scratch.split(whole.reshape(self.shape, order="F"))
        return (block.reshape(-1, width) for block in self._numbers(0, math.prod(self.shape), width))

    def columns(self) -> Iterator[np.ndarray]:
        """Of a matrix with few rows, as the rows of its transpose."""
        height, width = self.shape
        if self.by_column:
            return (block.reshape(-1, height) for block in self._numbers(0, height * width, height))
        rows = [self._numbers(row * width, width) for row in range(height)]
        return (np.stack(blocks).T for blocks in zip(*rows, strict=True))

    def _numbers(self, first: int, count: int, multiple: int = 1) -> Iterator[np.ndarray]:
        size = self.dtype.itemsize
        step = self.scratch.block_rows(size * multiple) * multiple
        with self._opened() as file:
            file.seek(self._start + first * size)
            for start in range(0, count, step):
                wanted = min(step, count - start)
                yield np.frombuffer(file.read(wanted * size), self.dtype, wanted)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open(f"{self.name}.npy") as file:
                yield file
        except KeyError as error:
            raise InputError(f"{self.path} has no array {self.name}. {self.remedy}") from error
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError) as error:
            raise InputError(f"{self.path} is truncated or damaged: {error}. {self.remedy}") from error
