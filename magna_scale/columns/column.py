"""What every kind of column offers, and what those that hold numbers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import ndtr, ndtri

from magna_scale.columns.cells import Cells, FitRows
from magna_scale.columns.offsets import offsets_of

Curve = list[list[float]]  # rising knots, and the level that each is mapped to

LARGEST = 1e30  # float32 holds the difference of any two values up to here
KNOT_SHARES = np.concatenate([[0], ndtr(np.linspace(-2.5, 2.5, 30)), [1]])
HIGHEST_LEVEL = 3


@dataclass(kw_only=True)
class Column(ABC):
    """Its fields are plain values, and are its state in the schema."""

    name: str
    width: int  # how many features it gives
    sparse: bool = False
    file: bool = False  # whether it is a file beside the table
    standardized: bool = False  # whether data.standardize takes its mean and deviation out
    curves: list[Curve] = field(default_factory=list)  # through which the network maps its first features

    kind: ClassVar[str]

    @classmethod
    @abstractmethod
    def fit(cls, cells: Cells, rows: FitRows) -> Self: ...

    @abstractmethod
    def transform(self, cells: Cells) -> Iterator[Any]:
        """For each block of the cells, [n, width]: a float32 array, or a CSR matrix."""

    @abstractmethod
    def describe(self) -> str: ...

    def absent(self, cells: Cells) -> np.ndarray:
        """The dense features of a node that has no row."""
        return np.zeros(self.width, np.float32)

    def state(self) -> dict[str, Any]:
        return {"kind": self.kind, **vars(self)}


@dataclass(kw_only=True)
class NumericColumn(Column):
    """Each cell gives some numbers. Gaps are filled, and marked in a last feature if training had any."""

    fill: list[float] = field(default_factory=list)
    marks_gaps: bool = False
    offsets: list[float] | None = None  # subtracted before rounding to float32. None leaves them to each table

    @abstractmethod
    def numbers(self, cells: Cells) -> Iterator[np.ndarray]:
        """For each block, [n, k] float64, with NaN for a gap."""

    def curves_of(self, train: np.ndarray) -> list[Curve]:
        return [quantile_curve(values) for values in train.T]

    def fitted(self, cells: Cells, rows: FitRows) -> Self:
        train = np.concatenate([*self.numbers(cells.where(rows.train_sample))])
        known = train[~np.isnan(train).any(axis=1)]
        if (known == known[:1]).all():  # it may describe the nodes without a label, such as the shops of the users
            train = np.concatenate([*self.numbers(cells.where(rows.visible_sample))])
            known = train[~np.isnan(train).any(axis=1)]
        self.marks_gaps = len(known) < len(train) and cells.conventions.fill_gaps is None
        known = known if len(known) else np.zeros((1, train.shape[1]))
        self.fill = (np.mean if cells.conventions.fill_gaps else np.median)(known, axis=0).tolist()
        self.width = train.shape[1] + self.marks_gaps
        self.offsets = offsets_of(known.clip(*np.quantile(known, [0.05, 0.95], axis=0, method="nearest"))).tolist()
        self.curves = self.curves_of(known)
        return self

    def transform(self, cells: Cells) -> Iterator[np.ndarray]:
        if self.offsets is None:
            numbers = np.concatenate([*self.numbers(cells)])
            is_one_value = (numbers == numbers[:1]).all()  # which shows no differences to keep
            self.offsets = offsets_of(np.vstack([numbers, self.fill]) if is_one_value else numbers).tolist()
        return (self._features(block, cells) for block in self.numbers(cells))

    def absent(self, cells: Cells) -> np.ndarray:
        return self._features(np.full((1, len(self.fill)), np.nan), cells)[0]

    def _features(self, numbers: np.ndarray, cells: Cells) -> np.ndarray:
        gaps = np.isnan(numbers)
        filled = np.where(gaps, 0 if cells.conventions.fill_gaps == "zero" else self.fill, numbers)
        features = (filled - np.array(self.offsets)).astype(np.float32)
        return np.column_stack([features, gaps.any(axis=1)]) if self.marks_gaps else features


def quantile_curve(values: np.ndarray) -> Curve:
    """It maps ``values`` to a normal distribution. Where most are 0, so is their level, and the others' is about 1."""
    values = np.sort(values)
    knots = np.unique(values[(KNOT_SHARES * (len(values) - 1)).round().astype(int)])
    ranks = (values.searchsorted(knots, "left") + values.searchsorted(knots, "right")) / 2
    levels = ndtri(ranks / len(values)).clip(-HIGHEST_LEVEL, HIGHEST_LEVEL)
    others = values[values != 0]
    if 0 < len(others) < len(values) / 2:
        levels -= np.interp(0, knots, levels)
        levels /= np.sqrt(np.square(np.interp(others, knots, levels)).mean())
    return [knots.tolist(), levels.round(4).tolist()]
