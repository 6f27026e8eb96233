"""Callbacks that tests add to a run with ``--trainer.callbacks``, in this process or another."""

import atexit
import gc
import json
import os
import resource
import signal
import time
from collections import Counter
from pathlib import Path

import torch
from pytorch_lightning import Callback
from pytorch_lightning.loggers import CSVLogger


class Signal(Callback):
    """One rank sends itself a signal in the backward pass of a step, or in the validation after it."""

    def __init__(self, name: str, step: int, during: str = "backward", rank: int = 0):
        self.signal, self.step, self.during, self.rank = signal.Signals[name], step, during, rank

    def on_before_backward(self, trainer, module, loss):
        if self.during == "backward" and (trainer.global_step + 1, trainer.global_rank) == (self.step, self.rank):
            os.kill(os.getpid(), self.signal)

    def on_validation_batch_start(self, trainer, module, batch, index):
        if self.during == "validation" and (trainer.global_step, trainer.global_rank) == (self.step, self.rank):
            os.kill(os.getpid(), self.signal)


class Slow(Callback):
    def __init__(self, rank: int, seconds: float):
        self.rank, self.seconds = rank, seconds

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_rank == self.rank:
            time.sleep(self.seconds)


class RunOutOfMemory(Callback):
    def __init__(self, rank: int):
        self.rank = rank

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_rank == self.rank:
            raise torch.OutOfMemoryError("CUDA out of memory")


class Hold(Callback):
    """Rank 0 writes its process id to a file before a step, and waits there for a signal, once in a run."""

    def __init__(self, step: int, file: str):
        self.step, self.file = step, Path(file)

    def on_before_backward(self, trainer, module, loss):
        if trainer.is_global_zero and trainer.global_step + 1 == self.step and not self.file.exists():
            requests = next(callback.requests for callback in trainer.callbacks if hasattr(callback, "requests"))
            self.file.write_text(str(os.getpid()))
            deadline = time.monotonic() + 120
            while not requests.urgency and time.monotonic() < deadline:
                time.sleep(0.05)


class FillDisk(Callback):
    """From a step on, no file can grow past a kilobyte."""

    def __init__(self, step: int):
        self.step, self.limits = step, resource.getrlimit(resource.RLIMIT_FSIZE)

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1024, self.limits[1]))

    def on_exception(self, *_):
        resource.setrlimit(resource.RLIMIT_FSIZE, self.limits)


class Record(Callback):
    """Saves each step's rate, gradient and batch to ``{prefix}{rank}.pt``."""

    def __init__(self, prefix: str):
        self.prefix, self.steps = prefix, []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.nodes = batch.n_id.tolist()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradient = torch.cat([parameter.grad.flatten() for parameter in module.parameters()])
        self.steps.append({"lr": optimizer.param_groups[0]["lr"], "gradient": gradient, "nodes": self.nodes})

    def on_train_end(self, trainer, module):
        torch.save(self.steps, f"{self.prefix}{trainer.global_rank}.pt")


class ForbidWaiting(Callback):
    """Makes it an error to wait for the GPU, from each epoch's second step to the end of its last."""

    def on_train_batch_end(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("default" if trainer.is_last_batch else "error")

    def on_exception(self, *_):
        torch.cuda.set_sync_debug_mode("default")


class CountEvents(Callback):
    """On pretend GPUs, saves what happened between the starts of each two steps in ``events{rank}.json``."""

    def __init__(self):
        self.steps = []

    def on_train_batch_start(self, trainer, *_):
        from pretend_gpus import LOG

        entries = LOG[:]
        del LOG[: len(entries)]
        self.steps.append(Counter(f"{kind} {name}" for kind, name, _ in entries if kind != "upload"))

    def on_train_end(self, trainer, module):
        Path(f"events{trainer.global_rank}.json").write_text(json.dumps(self.steps[1:]))


class TimeUp(Callback):
    """Does at a given step what ``trainer.max_time`` does when its time is up."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == self.step


class Collector(Callback):
    """Reports the garbage collector's state in the run, and whether it is itself collected at exit."""

    def on_train_start(self, trainer, module):
        print(f"in the run: collecting {gc.isenabled()}, frozen {gc.get_freeze_count() > 10_000}")
        self.cycle = self

    def __del__(self):
        os.write(1, b"the callback was collected\n")


class GlooThreads(Callback):
    """Counts gloo's threads in the run, and again in the last exit handler, since it registers before the ranks do."""

    def __init__(self):
        atexit.register(self.count, "at exit")

    def setup(self, trainer, module, stage):
        self.count("in the run")

    @staticmethod
    def count(when):
        threads = sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))
        print(f"{threads} gloo threads {when}\n", end="", flush=True)


class FirstSave(CSVLogger):
    """Writes the hyperparameters at its first save alone, as TensorBoard's logger does."""

    def save(self):
        if not (file := Path("first_save.json")).exists():
            file.write_text(json.dumps(self.experiment.hparams))
