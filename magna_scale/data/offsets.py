"""Keeping the differences within a feature that lies far from 0, such as Unix times, which float32 would round away.

Such a feature is stored less an offset, which the scaling takes into account. All others are stored as they are.
"""

from collections.abc import Callable

import numpy as np

WHOLE_NUMBERS = 2**24  # float32 holds all of them up to here
FINEST_SHARE = 1e-3  # of a feature's range, which rounding may take
LEAST_GAIN = 16  # how many times finer an offset must make the values


def subtract_offsets(features: np.ndarray, exact: Callable[[np.ndarray], np.ndarray]) -> np.ndarray | None:
    """Change float32 ``features`` in place, and return each one's offset, or None if none needs one.

    ``exact`` gives some columns in float64. NaN is passed over.
    """
    low, high = (each.reduce(features, axis=0, initial=np.nan).astype(np.float64) for each in (np.fmin, np.fmax))
    size = np.maximum(-low, high)
    with np.errstate(invalid="ignore"):
        coarse = (size >= WHOLE_NUMBERS) | (size / WHOLE_NUMBERS > FINEST_SHARE * (high - low))
    columns, offsets = (coarse & np.isfinite(size)).nonzero()[0], np.zeros(features.shape[1], np.float32)
    for column, values in zip(columns, exact(columns).T if len(columns) else (), strict=True):
        if offset := _offset(values[~np.isnan(values)]):
            offsets[column], features[:, column] = offset, values - offset
    return offsets if offsets.any() else None


def _offset(values: np.ndarray) -> float:
    offset, spread = float(np.float32(np.median(values))), np.ptp(values)
    with np.errstate(over="ignore"):
        before, after = (np.abs(each - each.astype(np.float32)).max() for each in (values, values - offset))
    varies = spread > 1e-12 * abs(offset)  # by more than float64's own rounding
    merges = before >= 0.5 and len(np.unique(values.astype(np.float32))) < 0.99 * len(np.unique(values))
    matters = merges or (varies and before > FINEST_SHARE * spread)
    return offset if matters and LEAST_GAIN * after <= before else 0.0
