"""An exponential that LLVM can vectorise. Numba's own is one library call an element."""

import math

import numpy as np

from magna_scale.ops.native.jit import kernel

# ln 2 in two parts. The first has so few bits that multiplying it by an exponent is exact.
LN2_HIGH = np.float32(355 / 512)
LN2_LOW = np.float32(math.log(2) - 355 / 512)
LOG2_E = np.float32(1 / math.log(2))
TAYLOR = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))
# Below e^−60 a weight becomes 0: beside a largest weight of 1 it is lost in float32 anyway, and its
# products would be denormal numbers, which many processors handle slowly.
CUTOFF = np.float32(-60)


@kernel()
def exp_in_place(values: np.ndarray) -> None:
    """``exp`` of values that are at most 0, to the precision of their dtype. NaN stays NaN."""
    if values.itemsize == 8:
        for i in range(len(values)):
            values[i] = math.exp(values[i])
        return
    for i in range(len(values)):
        value = np.float32(values[i])
        clipped = value if value > CUTOFF else CUTOFF
        exponent = np.floor(clipped * LOG2_E + np.float32(0.5))
        rest = value - exponent * LN2_HIGH - exponent * LN2_LOW
        series = np.float32(0)
        for coefficient in TAYLOR:
            series = series * rest + coefficient
        power_of_two = np.int32((np.int32(exponent) + 127) << 23).view(np.float32)
        values[i] = np.float32(0) if value < CUTOFF else series * power_of_two
