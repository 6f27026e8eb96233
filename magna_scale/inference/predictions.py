"""A network's answers under the user's ids and class names."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from magna_scale.errors import NOT_FINITE, InputError
from magna_scale.inference.evaluation import Outputs
from magna_scale.tasks.task import Task

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, eq=False)
class Predictions:
    """NumPy arrays with a row for each node.

    Attributes:
        ids: The nodes' ids, or their row numbers in a ``Data``.
        predictions: The name of each node's likeliest class.
        probabilities: A column for each of the predictor's ``classes``.
        embeddings: The output of MAGNA's last block if it was asked for, and otherwise None.
    """

    ids: np.ndarray
    predictions: np.ndarray
    probabilities: np.ndarray
    embeddings: np.ndarray | None
    _task: Task = field(repr=False)

    @classmethod
    def _of(cls, outputs: list[Outputs], task: Task, ids: np.ndarray, rows: np.ndarray | slice = slice(None)) -> Self:
        """``rows`` picks from the outputs in the order of their nodes, and ``ids`` names what it picks."""
        probabilities = _in_order([(each.nodes, task.probabilities(each.values)) for each in outputs])[rows]
        if not np.isfinite(probabilities).all():
            raise InputError(NOT_FINITE)
        embedded = [each.embeddings for each in outputs if each.embeddings is not None]
        embeddings = _in_order(embedded)[rows] if embedded else None
        return cls(ids, task.predictions(probabilities), probabilities, embeddings, task)

    def to_pandas(self) -> "DataFrame":
        """With the columns of the CSV file that ``magna-scale predict`` writes."""
        import pandas as pd

        columns = {"node_id": self.ids, "prediction": self.predictions}
        columns |= dict(zip(self._task.columns(), self.probabilities.T, strict=True))
        if self.embeddings is not None:
            columns |= {f"embedding_{index}": column for index, column in enumerate(self.embeddings.T)}
        return pd.DataFrame(columns)


def _in_order(pairs: list[tuple[Tensor, Tensor]]) -> np.ndarray:
    nodes, rows = (torch.cat([part.cpu() for part in parts]) for parts in zip(*pairs, strict=True))
    return rows[nodes.argsort()].float().numpy()
