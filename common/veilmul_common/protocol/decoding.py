"""From exact integer products back to floats, and how far those are from the true products."""

import math

import numpy as np

from veilmul_common.arrays import Array, Floats, Integers
from veilmul_common.jit import kernel, wide_vectors
from veilmul_common.protocol.params import INPUT_NORM, MATRIX_NORM

_ROUNDING_DEVIATION = math.sqrt(1 / 12)


def typical_error(inputs: int, *, high: bool) -> float:
    """The standard deviation of a result, in units of the first integer product."""
    error = _ROUNDING_DEVIATION * math.hypot(INPUT_NORM, MATRIX_NORM)
    if not high:
        return error
    # What rounding leaves of each rest, and W₂·x₂, which is left out.
    terms = error / MATRIX_NORM, error / INPUT_NORM, _ROUNDING_DEVIATION
    return math.sqrt(inputs) * _ROUNDING_DEVIATION * math.hypot(*terms)


@kernel
def decode_block(
    mains: Integers,
    of_row_rests: Integers,
    of_column_rests: Integers,
    row_units: Floats,
    row_rest_units: Floats,
    units: Floats,
    rest_units: Floats,
    out: Array,
) -> None:
    """Add up the products and scale them into `out`."""
    wide_vectors()
    sums = np.empty(units.size)
    for t in range(out.shape[0]):
        main, target, row_unit = mains[t], out[t], row_units[t]
        for i in range(units.size):
            sums[i] = main[i]
        if rest_units.size:
            of_row_rest, of_column_rest = of_row_rests[t], of_column_rests[t]
            for i in range(units.size):
                sums[i] += of_row_rest[i] * row_rest_units[t] + of_column_rest[i] * rest_units[i]
        for i in range(units.size):
            target[i] = sums[i] * units[i] * row_unit
