"""Building a store's arrays from blocks of rows."""

from pathlib import Path

import numpy as np


class ArrayWriter:
    """In memory. An array takes its type from its first block, which may be empty."""

    def __init__(self) -> None:
        self._blocks: dict[str, list[np.ndarray]] = {}

    @property
    def names(self) -> list[str]:
        return list(self._blocks)

    def append(self, name: str, block: np.ndarray) -> None:
        self._blocks.setdefault(name, []).append(block)

    def array(self, name: str) -> np.ndarray:
        """Read-only like a mapped one, so that kernels are compiled once for both."""
        blocks = self._blocks[name]
        if len(blocks) > 1:
            blocks[:] = [np.concatenate(blocks)]
        view = np.ascontiguousarray(blocks[0]).view()
        view.flags.writeable = False
        return view


class FileWriter(ArrayWriter):
    """As ``.npy`` files in a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._shapes: dict[str, tuple[int, ...]] = {}

    @property
    def names(self) -> list[str]:
        return list(self._shapes)

    def append(self, name: str, block: np.ndarray) -> None:
        earlier = self._shapes.get(name)
        self._shapes[name] = shape = (len(block) + (earlier[0] if earlier else 0), *block.shape[1:])
        with (self.folder / f"{name}.npy").open("r+b" if earlier else "wb") as file:
            # NumPy leaves room in the header for the first axis to grow.
            header = {"descr": block.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            file.seek(0, 2)
            file.write(np.ascontiguousarray(block).data)

    def array(self, name: str) -> np.ndarray:
        return np.load(self.folder / f"{name}.npy", mmap_mode="r")
