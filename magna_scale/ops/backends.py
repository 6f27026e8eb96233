"""Which backend runs for given tensors."""

import logging
import os
import shutil
import subprocess
import sysconfig
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from magna_scale.errors import InputError
from magna_scale.ops import cpu, reference
from magna_scale.ops.adjacency import Adjacency

log = logging.getLogger(__name__)

BACKENDS = ("auto", "reference", "numba", "triton")


@cache  # so that the note about the reference backend appears once
def choose(backend: str, device: torch.device, dtype: torch.dtype) -> ModuleType:
    """The module with ``edge_softmax``, ``diffuse`` and ``hop`` for sums in ``dtype``."""
    if backend == "reference":
        return reference
    if backend != "triton" and device.type == "cpu":
        return cpu
    if backend == "numba":
        raise InputError(f"backend 'numba' needs CPU tensors, but these are on {device}; use 'auto'.")
    obstacle = _obstacle_to_triton(device, dtype)
    if obstacle is None and backend == "auto":  # whoever names Triton may have filled its cache, and need no compiler
        obstacle = _missing_build_tool()
    if obstacle is None:
        try:
            return _started(import_module("magna_scale.ops.gpu"), device)
        except Exception as error:  # Triton raises a different error for each thing that it lacks
            obstacle = f"Triton failed at its first kernel ({' '.join(str(error).split())[:300]})"
    if backend == "triton":
        raise InputError(f"backend 'triton' cannot run: {obstacle}. Use 'auto' or 'reference'.")
    log.warning("Using the slower reference backend on %s: %s.", device, obstacle)
    return reference


def _obstacle_to_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if not interpreted and device.type != "cuda":
        return "the Triton kernels need a CUDA device"
    if not interpreted and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs a GPU of compute capability 8.0 or later"
    if find_spec("triton") is None:
        return "Triton is not installed"
    if dtype != torch.float32:
        return "the Triton kernels do not take float64"
    return None


def _missing_build_tool() -> str | None:
    """Triton builds C extensions as it goes, and many compute nodes lack what that takes."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or "clang"
    command = [compiler, "-E", "-x", "c", f"-I{sysconfig.get_path('include', 'posix_prefix')}", "-"]
    try:
        failed = subprocess.run(command, input=b"#include <Python.h>", capture_output=True).returncode
    except OSError:
        return "Triton needs a C compiler; install or load gcc, or name one in the variable CC"
    if failed:
        return f"Triton needs Python.h, which {compiler} cannot read; install Python's headers, such as python3-dev"
    return None


def _started(kernels: ModuleType, device: torch.device) -> ModuleType:
    """Take one hop on a graph of one node, so that what Triton lacks shows now."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        loop = torch.arange(2, device=device), torch.zeros(1, dtype=torch.int32, device=device)
        value = torch.ones(1, 1, 1, dtype=torch.float32, device=device)
        kernels.diffuse(value, value[0], Adjacency._from_csr(*loop, None), 1, 0.0)
    return kernels
