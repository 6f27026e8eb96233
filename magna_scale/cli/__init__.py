"""The ``magna-scale`` command: help, dispatch, and turning a failure into a message and an exit status."""

import gc
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, TextIO

from magna_scale.cli.keys import COMMANDS
from magna_scale.errors import InputError, check_choice
from magna_scale.runs.signals import Interrupted, StopRequests

BAD_INPUT = 2


def main(argv: list[str] | None = None) -> int:
    command, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command == "--version":
        print(f"magna-scale {version('magna-scale')}")
        return 0
    if {"-h", "--help"} & {command, *args}:
        from magna_scale.cli.help import command_help, overview

        print(command_help(command) if command in COMMANDS else overview())
        return 0
    try:
        check_choice("The command", command, COMMANDS)
        with redirect_stdout(BrokenPipeSafeStream(sys.stdout)), _messages():
            _run(command, args)
    except InputError as error:
        print(f"magna-scale: error: {error}", file=sys.stderr)
        return BAD_INPUT
    except Interrupted as stop:
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _run(command: str, args: list[str]) -> None:
    with closing(StopRequests()) as requests, ExitStack() as stack:
        if command == "fit":  # before the slow imports: SLURM's warning would otherwise kill the job
            requests.listen(signal.SIGUSR1)
        if "pytorch_lightning" not in sys.modules and gc.isenabled():
            stack.enter_context(_frozen_libraries())
        from magna_scale.cli.commands.fit import fit
        from magna_scale.cli.commands.leaderboard import leaderboard
        from magna_scale.cli.commands.prepare import prepare
        from magna_scale.cli.commands.test import evaluate
        from magna_scale.cli.config import Config
        from magna_scale.training.cuda import tf32_products

        for name in ("pytorch_lightning", "lightning_fabric"):  # their banners and tips
            logging.getLogger(name).setLevel(logging.WARNING)
        logging.getLogger("pytorch_lightning.profilers").setLevel(logging.INFO)  # a report that was asked for
        config = Config(command, args)
        stack.enter_context(tf32_products(config.config.tf32))
        if command == "prepare":
            prepare(config)
        elif command == "fit":
            fit(config, requests)
        elif command == "leaderboard":
            leaderboard(config)
        elif command == "analyze":
            from magna_scale.cli.commands.analyze import analyze

            analyze(config)
        else:
            evaluate(config)


@contextmanager
def _frozen_libraries() -> Iterator[None]:
    """Import the libraries out of the garbage collector's sight. Scanning them takes an eighth of a short command."""
    gc.disable()
    try:
        import_module("magna_scale.cli.commands.fit")
        gc.freeze()
    finally:
        gc.enable()
    try:
        yield
    finally:
        gc.unfreeze()  # Triton would report frozen objects as leaks at exit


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
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        with tqdm.external_write_mode(self.stream, nolock=True):
            super().emit(record)


@contextmanager
def _messages() -> Iterator[None]:
    """Print this package's log, and hide two deprecation notices that concern our dependencies and not the user."""
    log, handler = logging.getLogger("magna_scale"), AboveProgressBars(sys.stdout)
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)")
            warnings.filterwarnings("ignore", r"(?s).*(Changing class_path|only one JsonargparseDeprecationWarning)")
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
