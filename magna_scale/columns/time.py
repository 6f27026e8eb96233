"""Dates as features."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from magna_scale.columns.cells import Cells, FitRows
from magna_scale.columns.column import Curve, NumericColumn, quantile_curve
from magna_scale.columns.dates import DAY, DateFormat, as_date, date_format, read_dates

YEAR = 31_556_952  # seconds
CYCLES = [YEAR, 7 * DAY, DAY]
LEAST_TURNS = 1.5  # of a cycle in training, to tell it from a trend


@dataclass(kw_only=True)
class Time(NumericColumn):
    """Years since ``origin``; then the place in the year, in the week and in the day, as sines and then as cosines."""

    format: DateFormat
    origin: float  # in Unix time

    kind = "date"

    @classmethod
    def fit(cls, cells: Cells, rows: FitRows) -> Self:
        layout = date_format(cells)
        seconds = np.concatenate([*read_dates(cells.where(rows.train_sample), layout)])
        origin = 0.0 if np.isnan(seconds).all() else float(np.nanmedian(seconds))
        return cls(name=cells.name, width=0, format=layout, origin=origin).fitted(cells, rows)

    def numbers(self, cells: Cells) -> Iterator[np.ndarray]:
        for seconds in read_dates(cells, date_format(cells, self.format)):
            times = np.nan_to_num(seconds).astype(np.int64).astype("datetime64[s]")
            year = times.astype("datetime64[Y]")
            within_year = (times - year) / ((year + 1).astype(times.dtype) - year)
            angles = 2 * np.pi * np.stack([within_year, seconds / DAY % 7 / 7, seconds / DAY % 1], axis=1)
            features = np.column_stack(
                [(seconds - self.origin) / YEAR, np.sin(angles).round(6), np.cos(angles).round(6)]
            )
            features[np.isnan(seconds)] = np.nan
            yield features

    def curves_of(self, train: np.ndarray) -> list[Curve]:
        """A cycle that training has not gone through counts for nothing."""
        span = YEAR * np.ptp(np.quantile(train[:, 0], [0.1, 0.9]))
        curves = [quantile_curve(train[:, 0])]
        for values, cycle in zip(train.T[1:], 2 * CYCLES, strict=True):
            bounds = [float(values.min()), float(values.max())]
            curves.append([bounds, bounds] if span >= LEAST_TURNS * cycle and np.ptp(bounds) else [[0], [0]])
        return curves

    def describe(self) -> str:
        if not self.curves:
            return self.kind
        knots = self.curves[0][0]
        first, last = (as_date(round(self.origin + YEAR * years)) for years in (knots[0], knots[-1]))
        return f"date, {first} to {last}" + (", with gaps" if self.marks_gaps else "")
