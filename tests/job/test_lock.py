"""One live job in a run directory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from commands import SMALL, run

from magna_scale.errors import InputError
from magna_scale.job import lock as run_lock
from magna_scale.job.lock import RunLock

FIT = f"fit {SMALL} --trainer.default_root_dir run"


@pytest.fixture
def quick_heart(monkeypatch):
    monkeypatch.setattr(run_lock, "HEARTBEAT_SECONDS", 0.05)


def claim(**changes):
    Path("run/.lock").mkdir(parents=True)
    Path("run/.lock/3").write_text(json.dumps({**run_lock._identity(), **changes}))


def test_a_second_live_job_is_refused(quick_heart, capsys):
    first = RunLock(Path("run"))
    first.acquire()
    run(FIT, 2)
    assert f"in use by process {os.getpid()}" in capsys.readouterr().err
    first.check()
    first.release()
    run(FIT)


@pytest.mark.parametrize("owner", ["dead process", "earlier start of this job"])
def test_a_dead_job_is_replaced_without_waiting(owner, monkeypatch):
    monkeypatch.setattr(run_lock.time, "sleep", lambda _: pytest.fail("it waited"))
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    if owner == "dead process":
        claim(pid=int(subprocess.check_output([sys.executable, "-c", "import os; print(os.getpid())"])))
    else:
        claim(host="another-node")
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    lock = RunLock(Path("run"))
    lock.acquire()
    assert [path.name for path in Path("run/.lock").iterdir()] == ["4"]
    lock.release()


def test_a_silent_job_is_replaced_and_cannot_write_again(monkeypatch):
    monkeypatch.setattr(run_lock, "SILENCE_SECONDS", 0.1)
    monkeypatch.setattr(RunLock, "_beat", lambda self: None)
    suspended, successor = RunLock(Path("run")), RunLock(Path("run"))
    suspended.acquire()
    successor.acquire()
    with pytest.raises(InputError, match="taken over"):
        suspended.check()
    suspended.release()
    successor.check()
