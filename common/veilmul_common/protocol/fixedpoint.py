"""Fixed point: each row is scaled to a fixed Euclidean norm and rounded.

By Cauchy-Schwarz no product of two such rows overflows, so nothing needs calibrating. A row's norm
is summed in integers, which makes its bits independent of layout, batch and machine.
"""

import math
from typing import NamedTuple

import numpy as np

from veilmul_common.arrays import Array, Fixed, Floats
from veilmul_common.jit import inlined, kernel, wide_vectors

NORM_BITS = 20
LIFT_BITS = 800  # lifts rows near the bottom of float64 clear of underflow
_MAGNITUDE = np.int64(0x7FFF_FFFF_FFFF_FFFF)


class Encoded(NamedTuple):
    """Rows in fixed point.

    `values * units[:, None]` approximates the rows. `rest` is what rounding left, in units.
    """

    values: Fixed
    units: Floats
    rest: Floats


def encode(rows: Array, factors: Floats, norm: float, *, keep_rest: bool = False) -> Encoded:
    """Encode `rows * factors`. The rows are finite, C-contiguous and float32 or float64."""
    values = np.empty(rows.shape, np.int32)
    units = np.empty(len(rows))
    rest = np.empty(rows.shape if keep_rest else (len(rows), 0))
    _encode(rows, factors, norm, values, units, rest)
    return Encoded(values, units, rest)


@kernel
def scale_row(row: Array, factors: Floats, lift: float, scaled: Floats) -> float:
    """Fill `scaled` and return its largest magnitude."""
    wide_vectors()
    peak = np.int64(0)
    for j in range(row.size):
        value = scaled[j] = np.float64(row[j]) * (lift * factors[j])
        # Magnitudes order as their bits do, and an integer maximum vectorises without fast-math.
        peak = max(peak, np.float64(value).view(np.int64) & _MAGNITUDE)
    return np.int64(peak).view(np.float64)


@kernel
def magnitude_square(value: float) -> np.int64:
    """Rounded up, so that a norm is never underestimated."""
    magnitude = np.int64(np.int32(np.ceil(abs(value))))
    return magnitude * magnitude


@inlined
def rounded(scaled: float, gain: float) -> np.int32:
    return np.int32(np.rint(scaled * gain))


@kernel
def round_row(scaled: Floats, gain: float, values: Fixed, rest: Floats) -> None:
    wide_vectors()
    for j in range(scaled.size):
        values[j] = rounded(scaled[j], gain)
    for j in range(rest.size):
        rest[j] = scaled[j] * gain - values[j]


@kernel
def measure_row(row: Array, factors: Floats, norm: float, scaled: Floats) -> tuple[float, float]:
    """Fill `scaled`. Returns the row's unit, and the gain that takes `scaled` to the norm."""
    wide_vectors()
    lifted = 0
    peak = scale_row(row, factors, 1.0, scaled)
    if peak < math.ldexp(1.0, -LIFT_BITS):
        lifted = LIFT_BITS
        peak = scale_row(row, factors, math.ldexp(1.0, lifted), scaled)
    exponent = math.frexp(peak)[1] - NORM_BITS
    prescale = math.ldexp(1.0, -exponent)
    squares = np.int64(0)
    for j in range(scaled.size):
        squares += magnitude_square(scaled[j] * prescale)
    root = math.sqrt(squares)
    return math.ldexp(root / norm, exponent - lifted), prescale * (norm / root) if squares else 0.0


@kernel
def longest_square(rows: Fixed) -> int:
    """The square of the longest row's norm, or at least 2^40 if an entry is beyond ±2^20."""
    longest = 0
    for row in rows:
        total = 0
        for j in range(row.size):
            size = min(abs(int(row[j])), 1 << 20)  # too long already, and the sum cannot wrap
            total += size * size
        longest = max(longest, total)
    return longest


@kernel
def _encode(
    rows: Array, factors: Floats, norm: float, values: Fixed, units: Floats, rest: Floats
) -> None:
    scaled = np.empty(rows.shape[1])
    for t in range(rows.shape[0]):
        units[t], gain = measure_row(rows[t], factors, norm, scaled)
        round_row(scaled, gain, values[t], rest[t])
