"""From a float matrix and float rows to the integer products that stand for them, and back."""

from typing import NamedTuple

import numpy as np

from veilmul_common.arrays import Array, Fixed, Floats, Integers
from veilmul_common.jit.threads import share_out
from veilmul_common.protocol import balance, fixedpoint
from veilmul_common.protocol.decoding import decode_block, typical_error
from veilmul_common.protocol.params import INPUT_NORM, MATRIX_NORM
from veilmul_common.sizes import ceil_div

_SLAB_VALUES = 1 << 18
NO_UNITS = np.empty(0)


class RowUnits(NamedTuple):
    """What one integer is worth in each encoded row, and in high precision, in each row's rest."""

    main: Floats
    rest: Floats = NO_UNITS


class Codec:
    """The scales between a matrix's floats and its integers. High precision has `rest_units`:

    W·x ≈ W₁·x₁ + W₁·x₂ + W₂·x₁, where W₂ and x₂ encode what rounding left over.
    """

    def __init__(self, factors: Floats, units: Floats, rest_units: Floats = NO_UNITS) -> None:
        self.factors = factors
        self.units = units
        self.rest_units = rest_units
        self.high = rest_units.size > 0
        self.error = typical_error(len(factors), high=self.high)

    @property
    def rows_per_row(self) -> tuple[int, ...]:
        """How many rows each integer matrix multiplies for one of the caller's."""
        return (2, 1) if self.high else (1,)

    def fixed(self, rows: Array, factors: Floats, *, keep_rest: bool) -> fixedpoint.Encoded:
        return fixedpoint.encode(rows, factors, INPUT_NORM, keep_rest=keep_rest)

    def encode(self, rows: Array) -> tuple[list[Fixed], RowUnits]:
        """What each integer matrix is to multiply, and the units that decoding will need."""
        first = self.fixed(rows, self.factors, keep_rest=self.high)
        if not self.high:
            return [first.values], RowUnits(first.units)
        rest = self.fixed(first.rest, np.ones(len(self.factors)), keep_rest=False)
        both = np.concatenate((first.values, rest.values))
        return [both, first.values], RowUnits(first.units, rest.units)

    def split(self, products: list[Integers], rows: RowUnits) -> tuple[Integers, ...]:
        """W₁·x₁, W₁·x₂ and W₂·x₁. In standard precision only the first means anything."""
        return products[0], products[0][-len(rows.main) :], products[-1]

    def decode(self, products: list[Integers], rows: RowUnits, out: Array) -> None:
        """Fill `out`, which leaves off any filler rows, from checked products."""
        main, of_row_rest, of_matrix_rest = self.split(products, rows)
        decode_block(
            main, of_row_rest, of_matrix_rest,
            rows.main, rows.rest, self.units, self.rest_units, out,
        )  # fmt: skip


def encode_matrix(matrix: Array, factors: Floats, *, high: bool) -> tuple[Codec, list[Fixed]]:
    """The codec, and one or two integer matrices."""
    outputs, inputs = matrix.shape
    column_scales = balance.reciprocal(factors)
    integers = [np.empty(matrix.shape, np.int32) for _ in range(2 if high else 1)]
    units, rest_units = np.empty(outputs), np.empty(outputs if high else 0)
    step = max(1, _SLAB_VALUES // inputs)

    def encode_slabs(slabs: range) -> None:
        for slab in (slice(index * step, (index + 1) * step) for index in slabs):
            rows = np.ascontiguousarray(matrix[slab])
            first = fixedpoint.encode(rows, column_scales, MATRIX_NORM, keep_rest=high)
            integers[0][slab], units[slab] = first.values, first.units
            if high:
                rest = fixedpoint.encode(first.rest, np.ones(inputs), MATRIX_NORM)
                integers[1][slab], rest_units[slab] = rest.values, rest.units

    share_out(encode_slabs, ceil_div(outputs, step))
    units /= balance.smallest(factors)
    return Codec(factors, units, rest_units), integers
