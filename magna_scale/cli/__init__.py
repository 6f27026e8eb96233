"""The ``magna-scale`` command: help, dispatch, and turning a failure into a message and an exit status."""

import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module
from importlib.metadata import version

from magna_scale.cli.console import printing_messages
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
        with printing_messages():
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
        with _importing(stack):
            from magna_scale.cli.parsing import parse
            from magna_scale.runs.cuda import tf32_products

            run = getattr(import_module(f"magna_scale.cli.commands.{command}"), command)
            config = parse(command, args)
        with tf32_products(config.config.tf32):
            run(config, requests) if command == "fit" else run(config)


@contextmanager
def _importing(until_exit: ExitStack) -> Iterator[None]:
    """Keep the libraries out of the garbage collector's sight. Scanning them takes an eighth of a short command."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
        gc.freeze()
        until_exit.callback(gc.unfreeze)  # Triton would report frozen objects as leaks at exit
    finally:
        gc.enable()
