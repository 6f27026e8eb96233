"""The processes of one job, and how they agree."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from magna_scale.errors import InputError

T = TypeVar("T")


class Ranks:
    """With a gloo ``group``, through which no GPU waits. Without one, nothing is exchanged."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank, self.size, self.group = rank, size, group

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
