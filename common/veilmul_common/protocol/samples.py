"""Fixed point for convolutions: one scale a sample, set by its largest patch."""

import math

import numpy as np

from veilmul_common.arrays import Array, Fixed, Floats
from veilmul_common.jit import kernel
from veilmul_common.protocol.fixedpoint import (
    LIFT_BITS,
    NORM_BITS,
    Encoded,
    magnitude_square,
    round_row,
    scale_row,
)
from veilmul_common.protocol.geometry import Geometry


def encode_samples(
    samples: Array, factors: Floats, norm: float, geometry: Geometry, *, keep_rest: bool = False
) -> Encoded:
    """As `fixedpoint.encode`, with one factor for each channel, and no patch longer than `norm`."""
    maps = samples.reshape(len(samples), geometry.in_channels, -1)
    squares = np.zeros((len(maps), geometry.groups, maps.shape[2]), np.int64)
    lifts, exponents = np.zeros((2, len(maps)), np.int64)
    _sum_squares(maps, factors, squares, lifts, exponents)
    patches = sum(geometry.taps(squares.reshape(len(maps), -1, *geometry.size)), np.int64(0))
    roots = np.sqrt(patches.max(axis=(1, 2, 3)))
    gains = np.ldexp(np.divide(norm, roots, out=np.zeros(len(maps)), where=roots > 0), -exponents)
    values = np.empty(maps.shape, np.int32)
    rest = np.empty(maps.shape if keep_rest else (*maps.shape[:2], 0))
    _round(maps, factors, lifts, gains, values, rest)
    units = np.ldexp(roots / norm, exponents - lifts)
    return Encoded(values.reshape(samples.shape), units, rest.reshape(len(maps), -1))


@kernel
def _sum_squares(
    maps: Array, factors: Floats, squares: Array, lifts: Array, exponents: Array
) -> None:
    ones, scaled = np.ones(maps.shape[2]), np.empty(maps.shape[2])
    for n in range(maps.shape[0]):
        for lifted in (0, LIFT_BITS):
            lifts[n], peak = lifted, 0.0
            for c in range(factors.size):
                peak = max(
                    peak, scale_row(maps[n, c], ones, math.ldexp(factors[c], lifted), scaled)
                )
            if peak >= math.ldexp(1.0, -LIFT_BITS):
                break
        exponent = exponents[n] = math.frexp(peak)[1] - NORM_BITS
        prescale = math.ldexp(1.0, -exponent)
        for c in range(factors.size):
            row, factor = maps[n, c], math.ldexp(factors[c], lifts[n])
            total = squares[n, c * squares.shape[1] // factors.size]
            for j in range(row.size):
                total[j] += magnitude_square(row[j] * factor * prescale)


@kernel
def _round(
    maps: Array, factors: Floats, lifts: Array, gains: Floats, values: Fixed, rest: Floats
) -> None:
    scaled = np.empty(maps.shape[2])
    for n in range(maps.shape[0]):
        for c in range(factors.size):
            row, factor = maps[n, c], math.ldexp(factors[c], lifts[n])
            for j in range(row.size):
                scaled[j] = row[j] * factor
            round_row(scaled, gains[n], values[n, c], rest[n, c])
