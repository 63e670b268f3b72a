"""From a float matrix and float rows to the integer products that stand for them, and back."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from veilmul.parallel import share_out
from veilmul.secret import entropy
from veilmul_common import balance, fixedpoint
from veilmul_common.jit import Array, Fixed, Floats, kernel, wide_vectors
from veilmul_common.params import NOISE_DEVIATION, Params

Integers = NDArray[np.int64]

_SLAB_VALUES = 1 << 18
_ROUNDING_DEVIATION = math.sqrt(1 / 12)
NO_UNITS = np.empty(0)


class EncodedRows(NamedTuple):
    """`operands[n]` is what the n-th integer matrix is to multiply."""

    operands: tuple[Fixed, ...]
    units: Floats
    rest_units: Floats


class Scales(NamedTuple):
    """What lets masking encode some rows on the way, and unmasking decode their results.

    A result is its integer, rounded to the grid, times its output's unit and its row's.
    """

    factors: Floats
    row_units: Floats
    units: Floats
    grid: float


class Codec:
    """A matrix's scales. With `rest_units` it works in high precision:

    W·x ≈ W₁·x₁ + W₁·x₂ + W₂·x₁, where W₂ and x₂ encode what rounding, and noise, left over.
    """

    def __init__(
        self, params: Params, factors: Floats, units: Floats, rest_units: Floats, *, hidden: bool
    ) -> None:
        self.params = params
        self.factors = factors
        self.units = units
        self.rest_units = rest_units
        self.high = rest_units.size > 0
        self.error = _typical_error(params, len(factors), hidden=hidden, high=self.high)
        # A hidden matrix's exact low bits are equations in its key, so they are rounded away.
        self._grid = math.ldexp(0.5, math.frexp(self.error)[1]) if hidden else 0.0

    @property
    def rows_per_row(self) -> tuple[int, ...]:
        """How many rows each integer matrix multiplies for one of the caller's."""
        return (2, 1) if self.high else (1,)

    def fixed(self, rows: Array, factors: Floats, *, keep_rest: bool) -> fixedpoint.Encoded:
        return fixedpoint.encode(rows, factors, self.params.input_norm, keep_rest=keep_rest)

    def encode(self, rows: Array) -> EncodedRows:
        first = self.fixed(rows, self.factors, keep_rest=self.high)
        if not self.high:
            return EncodedRows((first.values,), first.units, NO_UNITS)
        rest = self.fixed(first.rest, np.ones(len(self.factors)), keep_rest=False)
        both = np.concatenate((first.values, rest.values))
        return EncodedRows((both, first.values), first.units, rest.units)

    def scales(self, rows: int) -> Scales | None:
        """With row units yet to be filled in, or None if this takes `encode` and `decode`."""
        if self.high:
            return None
        return Scales(self.factors, np.empty(rows), self.units, max(self._grid, 1.0))

    def split(self, products: list[Integers], rows: EncodedRows) -> tuple[Integers, ...]:
        """W₁·x₁, W₁·x₂ and W₂·x₁. In standard precision only the first means anything."""
        return products[0], products[0][-len(rows.units) :], products[-1]

    def decode(self, products: list[Integers], rows: EncodedRows, out: Array) -> None:
        """Fill `out`, which leaves off any filler rows, from checked products."""
        main, of_row_rest, of_matrix_rest = self.split(products, rows)
        decode_block(
            main, of_row_rest, of_matrix_rest,
            rows.units, rows.rest_units, self.units, self.rest_units, self._grid, out,
        )  # fmt: skip


def encode_matrix(
    matrix: Array, factors: Floats, params: Params, *, hidden: bool, high: bool
) -> tuple[Codec, list[Fixed]]:
    """The codec and one or two integer matrices. Hidden ones get fresh noise on every call."""
    outputs, inputs = matrix.shape
    column_scales = balance.reciprocal(factors)
    integers = [np.empty(matrix.shape, np.int32) for _ in range(2 if high else 1)]
    units, rest_units = np.empty(outputs), np.empty(outputs if high else 0)
    step = max(1, _SLAB_VALUES // inputs)

    def add_noise(values: Fixed) -> Array | int:
        noise = entropy.noise(values.size).reshape(values.shape) if hidden else 0
        values += noise
        return noise

    def encode_slabs(slabs: range) -> None:
        for slab in (slice(index * step, (index + 1) * step) for index in slabs):
            rows = np.ascontiguousarray(matrix[slab])
            first = fixedpoint.encode(rows, column_scales, params.matrix_norm, keep_rest=high)
            noise = add_noise(first.values)
            integers[0][slab], units[slab] = first.values, first.units
            if high:
                rest = fixedpoint.encode(first.rest - noise, np.ones(inputs), params.matrix_norm)
                add_noise(rest.values)
                integers[1][slab], rest_units[slab] = rest.values, rest.units

    share_out(encode_slabs, -(-outputs // step))
    units /= balance.smallest(factors)
    return Codec(params, factors, units, rest_units, hidden=hidden), integers


def _typical_error(params: Params, inputs: int, *, hidden: bool, high: bool) -> float:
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
