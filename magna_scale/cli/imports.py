"""Importing the large libraries out of the garbage collector's sight.

Scanning them takes an eighth of a short command, and taking them apart at exit a quarter.
"""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def frozen_imports(library: str) -> Iterator[None]:
    """Around the imports that bring in ``library``. Build nothing inside: it would never be collected."""
    if library in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
        gc.freeze()
        atexit.register(_unfreeze_for_triton)
    finally:
        gc.enable()


def _unfreeze_for_triton() -> None:
    """Later versions of Triton are built with nanobind, which would report their frozen objects as leaks."""
    bindings = sys.modules.get("triton._C.libtriton")
    if bindings is not None and any(type(each).__module__ == "nanobind" for each in vars(bindings).values()):
        gc.unfreeze()
