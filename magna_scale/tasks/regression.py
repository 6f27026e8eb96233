"""One number a node, or several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from torch import Tensor

from magna_scale.errors import InputError
from magna_scale.tasks.task import ColumnTask, Metric, Tally, varies


def column_scores(tally: Tally) -> dict[str, Tensor]:
    """Each metric for each label, in the user's units. NaN where it is not defined."""
    from torchmetrics.functional import mean_absolute_error, mean_squared_error, r2_score  # a slow import

    scores = {name: torch.full(tally["scale"][0].shape, torch.nan, dtype=torch.float64) for name in Regression.metrics}
    for column, scale in enumerate(tally["scale"][0]):
        known = ~tally["labels"][:, column].isnan()
        outputs = tally["outputs"][known, column].double()
        labels = tally["labels"][known, column].double()
        if len(labels):
            scores["rmse"][column] = mean_squared_error(outputs, labels, squared=False) * scale
            scores["mae"][column] = mean_absolute_error(outputs, labels) * scale
        if len(labels) > 1 and labels.var() > 0:
            spread = labels.std()  # torchmetrics takes a small variance for none
            scores["r2"][column] = r2_score(outputs / spread, labels / spread)
    return scores


def _mean_over_columns(tally: Tally, name: str) -> float | None:
    if not tally["outputs"].isfinite().all():
        return float("nan")
    mean = column_scores(tally)[name].nanmean()
    return None if mean.isnan() else float(mean)


@dataclass(frozen=True)
class Regression(ColumnTask):
    """``classes`` names the labels. The network sees and gives each less its ``mean`` and divided by its ``std``."""

    mean: Sequence[float]
    std: Sequence[float]

    name: ClassVar[str] = "regression"
    has_probabilities: ClassVar[bool] = False
    metrics: ClassVar[Mapping[str, Metric]] = {
        "r2": Metric("R²", lambda tally: _mean_over_columns(tally, "r2"), layout=".4f"),
        "rmse": Metric("RMSE", lambda tally: _mean_over_columns(tally, "rmse"), False, ".5g"),
        "mae": Metric("MAE", lambda tally: _mean_over_columns(tally, "mae"), False, ".5g"),
    }

    def encode(self, labels: np.ndarray) -> np.ndarray:
        return ((labels - np.array(self.mean)) / np.array(self.std)).astype(np.float32)

    def as_inputs(self, labels: np.ndarray) -> np.ndarray:
        return np.nan_to_num(self.encode(labels))

    def loss(self, outputs: Tensor, labels: Tensor, smoothing: float, weights: Tensor | None) -> Tensor:
        if smoothing:
            _refuse("model.label_smoothing")
        errors = (outputs[:, : self.width] - labels.nan_to_num()).masked_fill(labels.isnan(), 0)
        return errors.square().sum() / self.width

    def loss_weights(self, wanted: Any, train: np.ndarray) -> Tensor:
        _refuse("model.class_weights")

    def disagreement(self, passes: list[Tensor], temperature: float) -> Tensor:
        outputs = torch.stack(passes)
        return (outputs - outputs.detach().mean(0)).square().sum() / len(passes) / self.width

    def check_monitor(self, monitor: str, labels: np.ndarray, dataset: str) -> None:
        if monitor == "r2" and not varies(labels):
            raise InputError(
                f"R² needs validation targets that differ, and those of {dataset} do not. Set model.monitor to rmse."
            )

    def suited_monitor(self, train: np.ndarray, valid: np.ndarray) -> str:
        return "r2" if varies(valid) else "rmse"

    def tally(self, outputs: Tensor, labels: Tensor) -> Tally:
        loss = self.loss(outputs, labels.to(outputs.device), 0, None).float()[None]
        return {"loss": loss, "labels": labels, "outputs": outputs, "scale": torch.tensor([self.std])}

    def estimates(self, outputs: Tensor) -> Tensor:
        mean, std = torch.tensor([self.mean, self.std], dtype=outputs.dtype).to(outputs.device)
        return outputs * std + mean

    def to_spread(self, outputs: Tensor) -> Tensor:
        return outputs

    def from_spread(self, rows: Tensor) -> Tensor:
        return rows

    def predictions(self, estimates: np.ndarray) -> np.ndarray:
        return estimates[:, 0] if self.width == 1 else estimates

    def describe(self, row: np.ndarray) -> str:
        known = [(name, value) for name, value in zip(self.classes, row, strict=True) if not np.isnan(value)]
        return ", ".join(f"{name} {value:.5g}" if self.width > 1 else f"{value:.5g}" for name, value in known)

    def columns(self) -> Sequence[str]:
        return ["prediction"] if self.width == 1 else self.titles("prediction")


def target_scaling(train: np.ndarray) -> tuple[tuple[float, ...], ...]:
    """Each label's mean and deviation over the nodes that have it. A constant one has deviation 1."""
    known = np.ma.masked_invalid(train.astype(np.float64))
    mean, std = (np.ma.filled(each, 0) for each in (known.mean(axis=0), known.std(axis=0)))
    return tuple(np.nan_to_num(mean).tolist()), tuple(np.where(std > 0, std, 1).tolist())


def _refuse(key: str) -> NoReturn:
    raise InputError(f"{key} is for classes and labels, and data.task is regression; leave it out.")
