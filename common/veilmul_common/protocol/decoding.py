"""From exact integer products back to floats, and how far those are from the true products."""

import math

import numpy as np

from veilmul_common.arrays import Array, Floats, Integers
from veilmul_common.jit import kernel, wide_vectors
from veilmul_common.protocol.params import NOISE_DEVIATION, Params

_ROUNDING_DEVIATION = math.sqrt(1 / 12)


def typical_error(params: Params, inputs: int, *, hidden: bool, high: bool) -> float:
    """The standard deviation of a result, in units of the first integer product."""
    of_weight = math.hypot(_ROUNDING_DEVIATION, NOISE_DEVIATION if hidden else 0)
    of_input = _ROUNDING_DEVIATION
    error = math.hypot(of_weight * params.input_norm, of_input * params.matrix_norm)
    if not high:
        return error
    return math.sqrt(inputs) * math.hypot(
        error * of_weight / params.matrix_norm,
        error * of_input / params.input_norm,
        of_weight * of_input,  # W₂·x₂, which is left out
    )


@kernel
def decode_block(
    mains: Integers,
    of_row_rests: Integers,
    of_column_rests: Integers,
    row_units: Floats,
    row_rest_units: Floats,
    units: Floats,
    rest_units: Floats,
    grid: float,
    out: Array,
) -> None:
    """Add up the products, round them to the grid if there is one, and scale them into `out`."""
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
        if grid:
            per_grid = 1 / grid
            for i in range(units.size):
                sums[i] = np.rint(sums[i] * per_grid) * grid
        for i in range(units.size):
            target[i] = sums[i] * units[i] * row_unit
