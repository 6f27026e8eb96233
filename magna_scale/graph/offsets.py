"""Keeping the differences within a feature that lies far from 0, such as Unix times, which float32 would round away.

Such a feature is stored less an offset, which the scaling takes into account. All others are stored as they are.
"""

from collections.abc import Callable

import numpy as np

from magna_scale.graph.statistics import row_blocks

WHOLE_NUMBERS = 2**24  # float32 holds all of them up to here
FINEST_SHARE = 1e-3  # of a feature's range, which rounding may take
LEAST_GAIN = 16  # how many times finer an offset must make the values


def subtract_offsets(
    features: np.ndarray,
    exact: Callable[[np.ndarray], np.ndarray],
    rows: np.ndarray | None = None,
    offsets: np.ndarray | None = None,
) -> np.ndarray | None:
    """Change float32 ``features`` in place, and return each one's offset, or None if none has one.

    ``exact`` gives some columns in float64. Unless ``offsets`` are given, they are fitted on ``rows``, or on all.
    NaN is passed over.
    """
    rows = np.arange(len(features)) if rows is None else rows
    columns = (_coarse(features, rows) if offsets is None else offsets).nonzero()[0]
    found = np.zeros(features.shape[1], np.float32)
    for column, values in zip(columns, exact(columns).T if len(columns) else (), strict=True):
        found[column] = _offset(values[rows]) if offsets is None else offsets[column]
        if found[column]:
            features[:, column] = values - float(found[column])
    return found if found.any() else None


def _coarse(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Which columns float32 may have blurred."""
    low, high = np.full((2, features.shape[1]), np.nan)
    for block in row_blocks(features, rows):
        low = np.fmin(low, np.fmin.reduce(block, axis=0, initial=np.nan))
        high = np.fmax(high, np.fmax.reduce(block, axis=0, initial=np.nan))
    size = np.maximum(-low, high)
    with np.errstate(invalid="ignore"):
        coarse = (size >= WHOLE_NUMBERS) | (size / WHOLE_NUMBERS > FINEST_SHARE * (high - low))
    return coarse & np.isfinite(size)


def _offset(values: np.ndarray) -> float:
    values = values[~np.isnan(values)]
    offset = float(np.float32(np.median(values)))
    spread = np.ptp(values)
    with np.errstate(over="ignore"):
        before, after = (np.abs(each - each.astype(np.float32)).max() for each in (values, values - offset))
    varies = spread > 1e-12 * abs(offset)  # by more than float64's own rounding
    merges = before >= 0.5 and len(np.unique(values.astype(np.float32))) < 0.99 * len(np.unique(values))
    matters = merges or (varies and before > FINEST_SHARE * spread)
    return offset if matters and LEAST_GAIN * after <= before else 0.0
