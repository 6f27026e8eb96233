"""One number a node, or several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from torch import Tensor

from magna_scale.errors import InputError
from magna_scale.tasks.task import ColumnTask, Metric, Tally, varies

FAR = 1000  # deviations from 0
LARGEST_EXPONENT = 15
HEAVY_SKEW = 1.5
HEADROOM = 2  # how many times the largest training label an estimate may be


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
    """``classes`` names the labels. The network sees and gives each less its ``mean`` and divided by its ``std``.

    Before that, a label with a ``unit`` above 0 is taken as asinh(label ÷ unit), which is its logarithm but near 0.
    Its estimates stay between 0 and its ``ceiling``.
    """

    mean: Sequence[float]
    std: Sequence[float]
    unit: Sequence[float] = ()
    ceiling: Sequence[float] = ()

    name: ClassVar[str] = "regression"
    has_probabilities: ClassVar[bool] = False
    metrics: ClassVar[Mapping[str, Metric]] = {
        "r2": Metric("R²", lambda tally: _mean_over_columns(tally, "r2"), layout=".4f"),
        "rmse": Metric("RMSE", lambda tally: _mean_over_columns(tally, "rmse"), False, ".5g"),
        "mae": Metric("MAE", lambda tally: _mean_over_columns(tally, "mae"), False, ".5g"),
    }

    def encode(self, labels: np.ndarray) -> np.ndarray:
        if self.unit:
            unit = np.array(self.unit)
            labels = np.where(unit > 0, np.arcsinh(labels / np.where(unit > 0, unit, 1)), labels)
        return ((labels - np.array(self.mean)) / np.array(self.std)).astype(np.float32)

    def as_inputs(self, labels: np.ndarray) -> np.ndarray:
        return np.nan_to_num(self.encode(labels))

    def loss(self, outputs: Tensor, labels: Tensor, smoothing: float, weights: Tensor | None) -> Tensor:
        if smoothing:
            _refuse("model.label_smoothing")
        known = labels.nan_to_num()
        errors = (outputs[:, : self.width] - known).masked_fill(labels.isnan(), 0).square()
        for column in np.flatnonzero(self.unit).tolist():
            deviance = _tweedie_deviance(outputs[:, column], known[:, column], self.std[column])
            errors[:, column] = deviance.masked_fill(labels[:, column].isnan(), 0)
        return errors.sum() / self.width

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
        """Of a heavy-tailed label, a few nodes would decide R²."""
        if self.unit:
            return "mae"
        return "r2" if varies(valid) else "rmse"

    def tally(self, outputs: Tensor, labels: Tensor) -> Tally:
        loss = self.loss(outputs, labels.to(outputs.device), 0, None).float()[None]
        if not self.unit:
            return {"loss": loss, "labels": labels, "outputs": outputs, "scale": torch.tensor([self.std])}
        numbers = {"labels": self._decoded(labels.double()), "outputs": self.estimates(outputs.double())}
        return {"loss": loss, "scale": torch.ones(1, self.width), **numbers}

    def estimates(self, outputs: Tensor) -> Tensor:
        """In float64 where the labels lie so far from 0 that float32 would blur them."""
        is_far = any(abs(mean) > FAR * std for mean, std in zip(self.mean, self.std, strict=True))
        numbers = self._decoded(outputs.double() if is_far else outputs)
        if not self.unit:
            return numbers
        ceiling = torch.tensor(self.ceiling, dtype=numbers.dtype).to(numbers.device)
        return torch.where(ceiling > 0, numbers.clamp(min=0).minimum(ceiling), numbers)

    def _decoded(self, rows: Tensor) -> Tensor:
        scaling = [self.mean, self.std, self.unit or [0] * self.width]
        mean, std, unit = torch.tensor(scaling, dtype=rows.dtype).to(rows.device)
        rows = rows * std + mean
        return torch.where(unit > 0, unit * rows.sinh(), rows) if self.unit else rows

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
    """The fields of a ``Regression``, from the nodes that have each label. A constant one has deviation 1."""
    fields = []
    for column in train.astype(np.float64).T:
        known = column[~np.isnan(column)] if not np.isnan(column).all() else np.zeros(1)
        unit = ceiling = 0.0
        if _is_heavy_tailed(known):
            unit = np.quantile(known[known > 0], 0.1)
            ceiling = HEADROOM * known.max()
            known = np.arcsinh(known / unit)
        fields.append([known.mean(), known.std() or 1, unit, ceiling])
    mean, std, units, ceilings = map(tuple, np.array(fields).reshape(-1, 4).T.tolist())
    return (mean, std, units, ceilings) if any(units) else (mean, std)


def _tweedie_deviance(outputs: Tensor, labels: Tensor, std: float) -> Tensor:
    """With power 1.5, of standardised logarithms. Unlike their squared error, it is least at the mean number."""
    root = (outputs * std / 2).clamp(-LARGEST_EXPONENT, LARGEST_EXPONENT).exp()
    return 4 * ((labels * std / 2).exp() - root).square() / root / std**2


def _is_heavy_tailed(values: np.ndarray) -> bool:
    """Whether none is negative, and they lean far to the right, with 0 within their spread."""
    spread = values.std()
    if values.min() < 0 or values.min() >= spread or len(np.unique(values)) < 10:
        return False
    return bool((((values - values.mean()) / spread) ** 3).mean() > HEAVY_SKEW)


def _refuse(key: str) -> NoReturn:
    raise InputError(f"{key} is for classes and labels, and data.task is regression; leave it out.")
