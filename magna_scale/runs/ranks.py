"""The processes of one job, and how they agree."""

import atexit
import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer

from magna_scale.errors import InputError

T = TypeVar("T")


@contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The ranks could not connect: {cause}. They talk over gloo, beside NCCL on GPUs, and gloo listens at the "
            "address of the host's name, which may be a local one such as 127.0.1.1. If that is the cause, set "
            "GLOO_SOCKET_IFNAME to a network interface that joins the nodes, such as eth0 or ib0; `ip address` "
            "lists them."
        ) from error


class Ranks:
    """Starts and connects the trainer's processes ahead of its run. They talk over gloo, so no GPU waits."""

    def __init__(self, trainer: Trainer) -> None:
        self.group = None
        if trainer.strategy.launcher is not None:
            trainer.strategy.launcher.launch(lambda: None, trainer=trainer)
            with _connecting():
                trainer.strategy.setup_environment()
        self.rank, self.size = trainer.global_rank, trainer.world_size
        if self.rank > 0:  # one voice is enough
            logging.getLogger("magna_scale").setLevel(logging.WARNING)
        if self.size > 1:
            with _connecting():
                self.group = dist.new_group(backend="gloo")
            atexit.register(self._disconnect)
            # trainer.max_time broadcasts after every step, and over NCCL the host would wait for its GPU.
            trainer.strategy.broadcast = self.broadcast  # type: ignore[method-assign]

    def _disconnect(self) -> None:
        """End gloo's threads while Python still runs: one that frees a tensor during shutdown aborts the process."""
        gc.collect()  # the threads end with the last reference to their group, and DDP's wrapper holds one
        self.group = None
        if dist.is_initialized():
            dist.destroy_process_group()

    def all_reduce_max(self, *votes: int) -> list[int]:
        """The maximum over all ranks of each vote."""
        if self.group is None:
            return list(votes)
        tensor = torch.tensor(votes)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor.tolist()

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Rank ``src``'s value."""
        values = [obj]
        if self.group is not None:
            dist.broadcast_object_list(values, src, self.group, torch.device("cpu"))
        return values[0]

    def run_on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run ``work`` on rank 0. Every rank gets its result, or raises its InputError."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = work()
            except InputError as error:
                outcome = error
        if isinstance(outcome := self.broadcast(outcome), InputError):
            raise outcome
        return outcome

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing elsewhere."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, 0, self.group)
        return values
