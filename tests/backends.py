"""The backends that the kernel tests run on. Triton's run on a GPU if there is one, and interpreted if not."""

from importlib.util import find_spec

import pytest
import torch

import magna_scale

INTERPRETED = not torch.cuda.is_available()

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
needs_cuda = pytest.mark.skipif(INTERPRETED, reason="needs a CUDA device")
TRITON = pytest.param("triton", marks=[needs_triton, pytest.mark.triton, pytest.mark.system])
every_backend = pytest.mark.parametrize("backend", ["numba", "reference", TRITON])


def device_for(backend):
    return "cuda" if backend == "triton" and not INTERPRETED else "cpu"


def is_slow(backend):
    """The interpreter takes about 10 ms for each row of each launch, so it gets fewer cases and hops."""
    return backend == "triton" and INTERPRETED


def attention_diffusion(*tensors, backend="auto", edge_score=None, **options):
    """The operation on the backend's device, from and to the CPU."""
    device = device_for(backend)
    moved = [tensor.to(device) for tensor in tensors]
    edge_score = None if edge_score is None else edge_score.to(device)
    return magna_scale.attention_diffusion(*moved, edge_score=edge_score, backend=backend, **options).cpu()
