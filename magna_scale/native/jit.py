"""How every numba kernel is compiled: without the GIL, and cached on disk.

Numba renews a cached kernel only when the kernel's own file changes. After editing a helper that
kernels in other files call, delete their ``__pycache__`` folders.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numba
import torch

P = ParamSpec("P")
T = TypeVar("T")


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """``numba.njit`` with this project's defaults. Kernels check no bounds: their callers must."""
    options = {"nogil": True, "error_model": "numpy", **options}

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # no folder for the cache is writable, as in a read-only container
            return numba.njit(**options)(function)

    return decorate


def opaque(function: Callable[P, T]) -> Callable[P, T]:
    """Keep ``torch.compile`` from tracing into numba, without importing the compiler unless it is in use."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    wrapper: Any = call
    wrapper.__code__ = wrapper.__code__.replace()  # the compiler limits how often it compiles one code object
    return call
