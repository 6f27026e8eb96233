"""The interface that all samplers share."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from magna_scale.graph.store import Store
from magna_scale.sampling.subgraph import Subgraph


class Sampler(ABC):
    """Decides which nodes and edges each batch of an epoch holds.

    A sampler keeps only its settings, each in an attribute named after its argument. A batch is a pure
    function of the epoch's key and its position, so any thread or rank can draw any batch.
    """

    constant = False  # whether every epoch has the same batches, so that they can be kept
    batch_unit: str | None = None  # what its ``batch_size`` counts, if it has one

    def prepare(self, store: Store) -> None:  # noqa: B027
        """Check the settings against the graph, and do any slow work that is cached on disk."""

    @abstractmethod
    def num_batches(self, seeds: np.ndarray) -> int: ...

    @abstractmethod
    def epoch(self, store: Store, seeds: np.ndarray, key: tuple[int, int]) -> Callable[[int], Subgraph]:
        """The function from a position to its batch. Each of ``seeds`` is a seed of exactly one."""

    def init_args(self) -> dict[str, object]:
        arguments = inspect.signature(type(self)).parameters
        return {name: value for name, value in vars(self).items() if name in arguments}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.init_args().items())})"
