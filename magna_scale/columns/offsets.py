"""Keeping the differences within a feature that lies far from 0, such as Unix times, which float32 would round away.

Such a feature is stored less an offset. All others are stored as they are.
"""

import numpy as np

WHOLE_NUMBERS = 2**24  # float32 holds all of them up to here
FINEST_SHARE = 1e-3  # of a feature's range, which rounding may take
LEAST_GAIN = 16  # how many times finer an offset must make the values


def offsets_of(features: np.ndarray) -> np.ndarray:
    """For each column of ``features`` [N, F], what to subtract, or 0. NaN is passed over."""
    low = np.fmin.reduce(features, axis=0, dtype=np.float64, initial=np.nan)
    high = np.fmax.reduce(features, axis=0, dtype=np.float64, initial=np.nan)
    size = np.maximum(-low, high)
    with np.errstate(invalid="ignore"):
        coarse = (size >= WHOLE_NUMBERS) | (size / WHOLE_NUMBERS > FINEST_SHARE * (high - low))
    offsets = np.zeros(features.shape[1])
    for column in np.flatnonzero(coarse & (size < np.finfo(np.float32).max)):
        offsets[column] = _offset(features[:, column].astype(np.float64))
    return offsets


def less_offsets(features: np.ndarray, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray | None]:
    """``features`` in float32, and what has been subtracted from them, if anything. It is fitted on ``rows``."""
    offsets = offsets_of(features[rows])
    with np.errstate(over="ignore"):
        if not offsets.any():
            return features.astype(np.float32), None
        return (features - offsets).astype(np.float32), offsets.astype(np.float32)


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
