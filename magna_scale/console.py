"""Where a command's messages go."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO


class BrokenPipeSafeStream:
    """Output that goes nowhere once its reader is gone. Ctrl-C ends ``| tee`` first, and the run must still save."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except BrokenPipeError:
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())
        return len(text)


class AboveProgressBars(logging.StreamHandler):
    def format(self, record: logging.LogRecord) -> str:
        return f"Warning: {record.getMessage()}" if record.levelno == logging.WARNING else record.getMessage()

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        with tqdm.external_write_mode(self.stream, nolock=True):
            super().emit(record)


@contextmanager
def printing_messages() -> Iterator[None]:
    """Print this package's log, and hide a notice from torch to Lightning that does not concern the user."""
    stream = BrokenPipeSafeStream(sys.stdout)
    log = logging.getLogger("magna_scale")
    handler = AboveProgressBars(stream)
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with redirect_stdout(stream), redirect_stderr(BrokenPipeSafeStream(sys.stderr)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)")
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


@contextmanager
def only_errors() -> Iterator[None]:
    log = logging.getLogger("magna_scale")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
