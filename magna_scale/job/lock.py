"""One live job in a run directory, on any shared file system.

``flock`` will not do: Lustre may be mounted without it, and NFS keeps the lock of a crashed node. So a job
claims the directory by creating the next numbered file in ``.lock/``, and touches that file while it lives.
The highest number is the owner. No clocks are compared, since those of two nodes can differ.
"""

import json
import logging
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from magna_scale.errors import InputError
from magna_scale.files import writing

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 60.0  # an owner that cannot be checked otherwise is dead after this long


class InUse(InputError):
    """A live job has the directory."""


class RunLock:
    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / ".lock"
        self._released = threading.Event()
        self._heart: threading.Thread | None = None

    def acquire(self) -> None:
        me = _identity()
        with writing(self.folder / "0", "Set trainer.default_root_dir to a writable folder with space."):
            while True:
                claims = self._claims()
                if claims:
                    self._wait_until_dead(claims[-1], me)
                self.claim = self.folder / str(int(claims[-1].name) + 1 if claims else 0)
                with suppress(FileExistsError), self.claim.open("x") as file:
                    json.dump(me, file)
                    break
            for claim in claims:
                claim.unlink(missing_ok=True)
        self._heart = threading.Thread(target=self._beat, name="magna-scale-heartbeat", daemon=True)
        self._heart.start()

    def check(self) -> None:
        """Call before writing: a job that was suspended for long may have been taken for dead."""
        if self._claims()[-1:] != [self.claim]:
            raise InputError(f"Another job has taken over {self.folder.parent}, so this one stops.")

    def release(self) -> None:
        if self._heart is not None and not self._released.is_set():
            self._released.set()
            self._heart.join()
            with suppress(OSError):
                self.claim.unlink()

    def _claims(self) -> list[Path]:
        return sorted((path for path in self.folder.iterdir() if path.name.isdigit()), key=lambda p: int(p.name))

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self.claim)

    def _wait_until_dead(self, claim: Path, me: dict[str, Any]) -> None:
        with suppress(FileNotFoundError):  # it was released meanwhile
            owner, first_beat = _read(claim)
            if _surely_dead(owner, me):
                return
            log.info("%s is claimed; watching for a sign of life.", self.folder.parent)
            deadline = time.monotonic() + SILENCE_SECONDS
            while time.monotonic() < deadline:
                time.sleep(HEARTBEAT_SECONDS / 4)
                owner, beat = _read(claim)
                if beat != first_beat:
                    job = f", SLURM job {owner['job']}" if owner.get("job") else ""
                    raise InUse(
                        f"{self.folder.parent} is in use by process {owner.get('pid')} on {owner.get('host')}"
                        f"{job}. Wait for it to end, or choose another trainer.default_root_dir."
                    )


def _identity() -> dict[str, Any]:
    namespace = Path("/proc/self/ns/pid")  # containers can share a host name and not their processes
    return {
        "host": socket.gethostname(),
        "namespace": namespace.stat().st_ino if namespace.exists() else None,
        "pid": os.getpid(),
        "job": os.environ.get("SLURM_JOB_ID"),
        "restart": int(os.environ.get("SLURM_RESTART_COUNT", 0)),
    }


def _read(claim: Path) -> tuple[dict[str, Any], int]:
    with claim.open() as file:  # opening makes NFS fetch the current time stamp
        beat = os.fstat(file.fileno()).st_mtime_ns
        try:
            return json.load(file), beat
        except ValueError:  # not written yet, or its job died before it was
            return {}, beat


def _surely_dead(owner: dict[str, Any], me: dict[str, Any]) -> bool:
    if not owner:
        return False
    if me["job"] and owner["job"] == me["job"] and owner["restart"] < me["restart"]:
        return True
    if (owner["host"], owner["namespace"]) != (me["host"], me["namespace"]):
        return False
    try:
        return psutil.Process(owner["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
