"""Importing the large libraries out of the garbage collector's sight. Scanning them is an eighth of a command."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def frozen_imports(library: str) -> Iterator[None]:
    """Around the imports that bring in ``library``."""
    if library in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
        gc.freeze()
        atexit.register(_unfreeze)
    finally:
        gc.enable()


def _unfreeze() -> None:
    """Lightning holds on to the user's callbacks, whose open files must be closed, and Triton would report leaks."""
    if "pytorch_lightning" in sys.modules or "triton" in sys.modules:
        gc.unfreeze()
