"""Column balancing, which lets features in different units keep their precision."""

import math

import numpy as np

from veilmul_common.arrays import Array, Floats
from veilmul_common.jit import kernel, wide_vectors
from veilmul_common.protocol.fixedpoint import scale_row

_ROUNDS = 3
_WIDEST_SPAN = 500  # binary orders of magnitude; keeps scaled rows inside float64


def column_factors(matrix: Array, input_scale: Floats | None = None) -> Floats:
    """Powers of two, at most 1, by which to multiply inputs and divide the matrix's columns.

    Without `input_scale`, an input is taken to be as small as its column is large. A zero column's
    factor is 0: its input cannot matter, so it must not use up precision.
    """
    peaks = np.maximum(matrix.max(axis=0), -matrix.min(axis=0)).astype(np.float64)
    used = peaks > 0
    factors = np.zeros(len(peaks))
    if used.any():
        sizes = _column_sizes(matrix, peaks) if input_scale is None else 1 / input_scale
        factors[used] = _nearest_powers_of_two(sizes[used])
    return factors


def kernel_factors(matrix: Array, taps: int, groups: int) -> Floats:
    """The same factors for every tap, since all of them read the same channels."""
    channels = matrix.shape[1] // taps
    factors = column_factors(matrix.reshape(-1, channels)) if groups == 1 else np.ones(channels)
    return np.tile(factors, taps)


def _column_sizes(matrix: Array, sizes: Floats) -> Floats:
    """Rows are levelled in each round, so that one in large units does not decide for all."""
    for _ in range(_ROUNDS):
        least = math.ldexp(1.0, -_WIDEST_SPAN)
        sizes = np.where(sizes > 0, np.maximum(sizes / sizes.max(), least), 0.0)
        sizes *= np.sqrt(_levelled_column_squares(matrix, reciprocal(sizes)))
    return sizes


def _nearest_powers_of_two(sizes: Floats) -> Floats:
    """Round positive sizes to powers of two, the largest to 1."""
    # Rounded about the median, or nearly equal sizes could land on both sides of a step.
    mantissas, exponents = np.frexp(sizes)
    middle = np.argsort(sizes, kind="stable")[len(sizes) // 2]
    exponents += np.frexp(mantissas / mantissas[middle] * math.sqrt(2))[1]
    return np.ldexp(1.0, np.maximum(exponents - exponents.max(), -_WIDEST_SPAN))


def reciprocal(factors: Floats) -> Floats:
    """The matrix's side of `factors`, scaled to at most 1: they multiply to `smallest(factors)`."""
    return np.divide(smallest(factors), factors, out=np.zeros(len(factors)), where=factors > 0)


def smallest(factors: Floats) -> float:
    return float(factors.min(where=factors > 0, initial=1.0))


@kernel
def _levelled_column_squares(matrix: Array, factors: Floats) -> Floats:
    """Column sums of squares of `matrix * factors`, with each row's peak scaled to 1."""
    wide_vectors()
    squares = np.zeros(matrix.shape[1])
    scaled = np.empty(matrix.shape[1])
    for i in range(matrix.shape[0]):
        peak = scale_row(matrix[i], factors, 1.0, scaled)
        if peak > 1e-300:
            level = 1 / peak
            for j in range(scaled.size):
                squares[j] += (scaled[j] * level) ** 2
    squares[squares == 0] = 1.0  # a column that underflowed keeps its size
    return squares
