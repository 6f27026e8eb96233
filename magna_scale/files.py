"""Writing files so that nobody ever reads half of one, and so that one process does the work for all."""

import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from magna_scale.errors import InputError

log = logging.getLogger(__name__)


@contextmanager
def writing(path: Path, remedy: str = "Free some space, or choose a place that is writable.") -> Iterator[None]:
    """Create the parent of ``path``, and explain a full disk or a read-only folder inside the block."""
    try:
        if path.parent.is_file():
            raise InputError(f"Cannot write {path}: {path.parent} is a file, not a folder. {remedy}")
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes ``path`` if the block succeeds.

    A file replaces an older one. A folder gives way to one that another process finished first.
    """
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        for file in temporary.rglob("*") if temporary.is_dir() else [temporary]:
            if file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        try:
            temporary.replace(path)
        except OSError:
            if not (temporary.is_dir() and path.is_dir()):
                raise
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary)
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with writing(path), atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def one_builder(path: Path) -> Iterator[None]:
    """Wait until no other process is building ``path``. Check again inside whether it exists.

    The lock only saves work, since results are renamed into place, so a file system without locks will do.
    """
    from filelock import FileLock, Timeout  # most commands build nothing

    lock = FileLock(path.with_name(f".{path.name}.lock"), fallback_to_soft=False)  # a soft one would outlive a kill
    with suppress(OSError):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Waiting for another process to finish %s", path)
            lock.acquire()
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
