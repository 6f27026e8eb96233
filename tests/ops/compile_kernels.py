"""Compile every Triton launch of the operation for one GPU architecture, with no GPU: ``compile_kernels.py 90``.

The launches are the real ones, turned into warm-ups, so they go through Triton's own choice of when to compile.
It prints the number of binaries of each kernel, first for one graph and then after graphs of other sizes.
"""

import json
import sys
from collections import defaultdict
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from magna_scale import attention_diffusion
from magna_scale.ops import attention, gpu

target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
)
binaries, real_run = defaultdict(dict), triton.JITFunction.run


def compile_only(kernel, *args, grid, warmup, **kwargs):
    compiled = real_run(kernel, *args, grid=grid, warmup=True, **kwargs)
    assert compiled.asm["cubin"]
    assert f".target sm_{target.arch}" in compiled.asm["ptx"]
    binaries[kernel.__name__][compiled.hash] = compiled


def run(nodes, edges):
    for heads, channels, typed in [(8, 32, False), (3, 5, True), (2, 600, False)]:
        shapes = [(nodes, heads, channels), (nodes, heads), (nodes, heads), (edges, heads)]
        leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
        options = {"edge_score": leaves[3], "edge_dropout": 0.5, "top_k": 2} if typed else {}
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            value = leaves[0].to(dtype)
            attention_diffusion(value, *leaves[1:3], torch.randint(nodes, (2, edges)), **options).sum().backward()
    print(json.dumps({name: len(found) for name, found in binaries.items()}))


if __name__ == "__main__":
    triton.JITFunction.run, attention.choose = compile_only, lambda *_: gpu
    for size in [(50, 777), (1, 1), (16, 512), (333, 4099)]:
        run(*size)
