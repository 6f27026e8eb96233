"""What every kind of target offers. Nothing outside this package knows what a target or an output means."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

Tally = dict[str, Tensor]  # what the metrics need of some scored nodes
Scores = dict[str, float]


class Metric(NamedTuple):
    title: str
    compute: Callable[[Tally], float | None]  # None where it is not defined
    higher_is_better: bool = True

    @property
    def mode(self) -> str:
        """As Lightning's callbacks name it."""
        return "max" if self.higher_is_better else "min"

    def merit(self, value: float) -> float:
        """The higher, the better."""
        return value if self.higher_is_better else -value


class Task(ABC):
    """Outputs are a network's rows [n, width]. Targets are the store's, with a row for each node."""

    metrics: ClassVar[Mapping[str, Metric]]  # the first is the headline
    dtype: ClassVar[type]  # of the targets, in a store and in a batch
    unknown: ClassVar[float]  # in the place of a target that a node does not have, or does not show

    @property
    @abstractmethod
    def width(self) -> int:
        """How many outputs a node has."""

    @abstractmethod
    def known(self, targets: Tensor) -> Tensor:
        """Which nodes have a target."""

    @abstractmethod
    def as_inputs(self, targets: np.ndarray) -> np.ndarray:
        """Known targets as rows [n, width] float32, to give to the network or to spread over the graph."""

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float, weights: Tensor | None) -> Tensor:
        """Summed over the nodes that have a target."""

    @abstractmethod
    def loss_weights(self, wanted: Any, train: np.ndarray) -> Tensor:
        """From ``model.class_weights`` and the training targets."""

    @abstractmethod
    def disagreement(self, passes: list[Tensor], temperature: float) -> Tensor:
        """The consistency loss of several passes' outputs, summed over the nodes."""

    @abstractmethod
    def check_monitor(self, monitor: str, targets: np.ndarray, dataset: str) -> None:
        """Refuse a metric that these validation targets leave undefined."""

    @abstractmethod
    def suited_monitor(self, train: np.ndarray, valid: np.ndarray) -> str:
        """The metric that best tells networks apart on such targets."""

    @abstractmethod
    def tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        """It has ``targets`` and the summed ``loss`` [1]. The tallies of several batches are joined end to end."""

    @abstractmethod
    def probabilities(self, outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def predictions(self, probabilities: np.ndarray) -> np.ndarray:
        """Each node's answer, under the user's names."""

    @abstractmethod
    def columns(self) -> Sequence[str]:
        """The title of each column of the probabilities."""
