"""Running ``magna-scale`` in other processes, without importing its libraries again for each.

Those imports take far longer than a test's run, so the processes are forked from a server that has done them.
A test of how a process starts or ends, or of how Lightning launches ranks, needs ``commands.spawn`` instead.
"""

import multiprocessing
import os
import runpy
import shlex
import socket
import sys
import tempfile
from functools import partial
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import torch
from commands import REPOSITORY, TIMEOUT, child_environment

from magna_scale.cli import main

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["fork_server"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def fork(command, status=0, ranks=1):
    """Each rank has one thread, and must end with ``status``, or one of a set. Returns what they printed."""
    return fork_call(partial(main, [*shlex.split(command), f"--trainer.devices={ranks}"]), status, ranks)


def fork_script(path, *arguments):
    """A script of the repository, as ``python PATH`` would run it."""
    return fork_call(partial(_script, str(REPOSITORY / path), *map(str, arguments)))


def fork_call(function, status=0, ranks=1, **variables):
    """The same for any function that can be pickled. It returns the exit status, or None for 0."""
    with mock.patch.dict(os.environ, child_environment()):  # the server finds what it preloads only through PYTHONPATH
        forkserver.ensure_running()
    port = free_port()
    with tempfile.NamedTemporaryFile() as log:
        processes = []
        for rank in range(ranks):
            place = {"LOCAL_RANK": str(rank), "MASTER_PORT": str(port)} if ranks > 1 else {}
            environment = child_environment() | place | variables
            processes.append(SERVER.Process(target=_rank, args=(function, environment, log.name)))
            processes[-1].start()
        try:
            for process in processes:
                process.join(TIMEOUT)
                assert process.exitcode in (status if isinstance(status, set) else {status}), Path(log.name).read_text()
        finally:
            for process in processes:
                process.kill()
        return Path(log.name).read_text()


def _script(*command):
    sys.argv = list(command)
    sys.path.insert(0, str(Path(command[0]).parent))
    runpy.run_path(command[0], run_name="__main__")


def _rank(function, environment, log):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    with Path(log).open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.exit(function())
