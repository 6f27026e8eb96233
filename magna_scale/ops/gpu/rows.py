"""How a sum over each row's edges is divided among programs, so that a hub does not stall a launch.

The edge list is cut into chunks of ``CHUNK`` edges. A first launch gives a program to each chunk, which sums it if
it lies wholly inside one row. A second gives a program to each row, which adds those sums to the edges left at its
two ends: fewer than two chunks' worth. Both grids follow from N and E, so nothing is read back from the device.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = 256


class Rows:
    def __init__(self, ptr: Tensor, num_edges: int) -> None:
        self.ptr = ptr
        self.count = len(ptr) - 1
        self.chunk = CHUNK
        starts = torch.arange(num_edges // CHUNK, device=ptr.device) * CHUNK
        self.owner = torch.searchsorted(ptr, starts, right=True) - 1  # the row of each chunk's first edge

    def launch(self, kernel: Any, head_blocks: int, out: Tensor, *args: Any, **options: Any) -> Tensor:
        """Fill ``out`` [N, ...] with a kernel whose arguments start ``ptr, owner, partial, out``."""
        partial = out.new_empty(len(self.owner), *out.shape[1:])
        for by_chunk, programs in [(True, len(partial)), (False, self.count)]:
            arguments = self.ptr, self.owner, partial, out, *args
            launch(kernel, (programs, head_blocks), *arguments, CHUNK=self.chunk, BY_CHUNK=by_chunk, **options)
        return out


def launch(kernel: Any, grid: tuple[int, int], first: Tensor, *args: Any, **options: Any) -> None:
    if all(grid):
        with torch.cuda.device_of(first):
            kernel[grid](first, *args, **options, enable_fp_fusion=True)


@triton.jit
def my_edges(ptr: tl.tensor, owner: tl.tensor, CHUNK: tl.constexpr, BY_CHUNK: tl.constexpr) -> tuple:
    """This program's row, first edge and number of edges; then the first and the number of chunks that it skips."""
    program = tl.program_id(0).to(tl.int64)
    if BY_CHUNK:
        row = tl.load(owner + program)
        begin = program * CHUNK
        count = (tl.load(ptr + row + 1) >= begin + CHUNK).to(tl.int64) * CHUNK
        first_chunk = program
        chunks = program * 0
    else:
        row = program
        begin = tl.load(ptr + row)
        end = tl.load(ptr + row + 1)
        first_chunk = (begin + CHUNK - 1) // CHUNK
        chunks = tl.maximum(end // CHUNK - first_chunk, 0)
        count = end - begin - chunks * CHUNK
    return row, begin, count.to(tl.int32), first_chunk, chunks.to(tl.int32)


@triton.jit
def skip_chunks(edge: tl.tensor, first_chunk: tl.tensor, chunks: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.where(edge >= first_chunk * CHUNK, edge + chunks.to(tl.int64) * CHUNK, edge)
