"""The processes of one job, and how they agree."""

import atexit
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from magna_scale.errors import InputError
from magna_scale.job.signals import Interrupted

T = TypeVar("T")
EXIT_SECONDS = 10


class Ranks:
    """With a gloo ``group``, through which no GPU waits. Without one, nothing is exchanged."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank = rank
        self.size = size
        self.group = group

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
        outcome = self.broadcast(outcome)
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing elsewhere."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, 0, self.group)
        return values


@contextmanager
def bounded_exit_on_failure() -> Iterator[None]:
    """If the block fails among other ranks, the process gets ``EXIT_SECONDS`` to exit, and is then killed.

    Closing a process group at exit waits for ranks that may in turn be waiting for this one, as when it alone ran out
    of GPU memory. The launcher ends the others only once this process is gone.
    """
    try:
        yield
    except Interrupted:  # on which all ranks have agreed
        raise
    except BaseException:
        if dist.is_initialized():
            atexit.register(signal.alarm, EXIT_SECONDS)  # it runs before the handlers that close the groups
        raise
