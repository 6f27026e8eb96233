"""Writing files so that nobody ever reads half of one, and so that one process does the work for all."""

import logging
import mmap
import os
import re
import shutil
import socket
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from magna_scale.errors import InputError

if TYPE_CHECKING:
    from filelock import BaseFileLock

log = logging.getLogger(__name__)

TEMPORARY = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{8}(?:-(?P<host>[0-9a-f]{4}))?(?:-(?P<process>[0-9]{1,9}))?\.tmp")
ABANDONED_SECONDS = 24 * 3600  # for another machine's work, whose processes cannot be seen from here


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
def temporary_beside(path: Path) -> Iterator[Path]:
    """Yield an unused name for a file or folder, and remove what has that name afterwards.

    The name tells which process has it, so that what a killed one leaves is removed by the next to write there.
    """
    _remove_abandoned(path.parent)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}-{_host()}-{os.getpid()}.tmp")
    try:
        yield temporary
    finally:
        _remove(temporary)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes ``path`` if the block succeeds.

    A file replaces an older one. A folder gives way to one that another process finished first.
    """
    with temporary_beside(path) as temporary:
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


def check_space(folder: Path, needed: float, work: str, remedy: str) -> None:
    with writing(folder / "scratch", remedy):
        tempfile.TemporaryFile(dir=folder).close()
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise InputError(f"{work} needs {needed / 1e9:.3g} GB in {folder}, which has {free / 1e9:.3g}. {remedy}")


def mapped_zeros(folder: Path, size: int) -> mmap.mmap:
    """A file without a name. It takes its space now, since a full disk would otherwise show as SIGBUS on writing."""
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:  # on macOS
            file.writelines(bytes(min(2**24, size - start)) for start in range(0, size, 2**24))
            file.flush()
        return mmap.mmap(file.fileno(), size)


def write_text(path: Path, text: str) -> None:
    with writing(path), atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def one_builder(path: Path) -> Iterator[None]:
    """Wait until no other process is building ``path``. Check inside whether it exists.

    The lock only saves work, since results are renamed into place, so a file system without locks will do.
    """
    from filelock import Timeout

    lock = _lock_of(path)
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


def same_file(first: Path, second: Path) -> bool:
    """Through any kind of link, and also for a file that is yet to be written."""
    with suppress(OSError):
        return first.samefile(second)
    return first.resolve() == second.resolve()


def _remove_abandoned(folder: Path) -> None:
    for leftover in folder.glob(".*.tmp"):
        found = TEMPORARY.fullmatch(leftover.name)
        with suppress(OSError):
            if found and _is_abandoned(leftover, found["host"], found["process"]):
                _remove(leftover)
                _remove_free_lock(folder / found["name"])


def _is_abandoned(temporary: Path, host: str | None, process: str | None) -> bool:
    import psutil

    if host not in (None, _host()):
        return time.time() - temporary.stat().st_mtime > ABANDONED_SECONDS
    return process is None or not psutil.pid_exists(int(process))


def _remove_free_lock(path: Path) -> None:
    """It raises an OSError if the lock is held."""
    lock = _lock_of(path)
    if Path(lock.lock_file).exists():
        with lock.acquire(blocking=False):
            Path(lock.lock_file).unlink()


def _lock_of(path: Path) -> "BaseFileLock":
    from filelock import FileLock  # most commands build nothing

    return FileLock(path.with_name(f".{path.name}.lock"), fallback_to_soft=False)  # a soft one would outlive a kill


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()) % 16**4:04x}"


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)  # NFS keeps a file that is still mapped; a later run removes it
    else:
        path.unlink(missing_ok=True)
