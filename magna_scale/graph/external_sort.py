"""Sorting more 64-bit keys than memory holds, by dealing them into files by their leading bits.

What is sorted is a record whose first field is ``key``. It may have others, which travel with it.
"""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from magna_scale.graph.scratch import Scratch

BUCKET_BITS = 8
SORTED_SHARE = 1 / 4  # of the memory, since one run is sorted while the one before is used


def fits_in_memory(size: int, scratch: Scratch) -> bool:
    return size <= scratch.memory * SORTED_SHARE


def sorted_runs(
    blocks: Iterable[np.ndarray], count: int, record: np.dtype, bits: int, scratch: Scratch
) -> Iterator[np.ndarray]:
    """Up to ``count`` records whose keys differ only in their last ``bits``, as runs in rising order.

    Keys that differ only in the very last bit come in one run. Bare keys may lose repeats. ``blocks`` are changed.
    """
    bare = record.names == ("key",)
    if fits_in_memory(count * record.itemsize * (1 if bare else 2), scratch) or (bits <= 1 and not bare):
        records = np.empty(count, record)
        end = 0
        for block in blocks:
            records[end : end + len(block)] = block
            end = end + len(block)
        records = _sorted(records[:end])
        yield records
    elif bits <= 1:
        yield np.unique(np.concatenate([np.unique(block["key"]) for block in blocks])).view(record)
    else:
        shift = max(bits - BUCKET_BITS, 1)
        with tempfile.TemporaryDirectory(dir=scratch.folder) as folder:
            for file in _deal(blocks, shift, Path(folder)):
                dealt = file.stat().st_size // record.itemsize
                yield from sorted_runs(_take(file, record, scratch), dealt, record, shift, scratch)


def _sorted(records: np.ndarray) -> np.ndarray:
    if records.dtype.names != ("key",):
        return records.take(records["key"].argsort())
    records["key"].sort()
    return records


def _deal(blocks: Iterable[np.ndarray], shift: int, folder: Path) -> list[Path]:
    """A file for each value of the bits above ``shift``, in their order."""
    buckets: set[int] = set()
    for block in map(_sorted, filter(len, blocks)):
        keys = block["key"]
        numbers = np.arange(keys[0] >> shift, (keys[-1] >> shift) + 1, dtype=np.uint64)
        for number, part in zip(
            numbers.tolist(), np.split(block, keys.searchsorted(numbers[1:] << shift)), strict=True
        ):
            if len(part):
                buckets.add(number)
                with (folder / str(number)).open("ab") as file:
                    file.write(part.view(np.uint8).data)
    return [folder / str(number) for number in sorted(buckets)]


def _take(path: Path, record: np.dtype, scratch: Scratch) -> Iterator[np.ndarray]:
    """Read a file, and delete it, so that its space serves the store."""
    with path.open("rb") as file:
        while len(block := np.fromfile(file, record, scratch.block_rows(record.itemsize))):
            yield block
    path.unlink()
