"""Putting the mask on and taking it off.

b = 2^g · (α·x mod 2^p) + R + e            mod 2^word
y = α⁻¹ · round((z − W·R) / 2^g)           mod 2^p, centred

Memory is slower than this arithmetic. So each direction is one pass, which also takes the sums
that Freivalds' check compares and can turn floats into x, or y into floats.
"""

import numpy as np

from veilmul.secret.encoding import Codec
from veilmul.secret.keys import Keys
from veilmul_common.arrays import Array, Bytes, Fixed, Floats, Integers, Words
from veilmul_common.jit import kernel, wide_vectors
from veilmul_common.jit.spans import AHEAD, SPAN, prefetch_span, span
from veilmul_common.protocol.fixedpoint import measure_row, rounded
from veilmul_common.protocol.params import Params
from veilmul_common.protocol.words import pack_into, unpack_into


class Mask:
    """The factor α and the word sizes of one product. Pads that have no rows stand for zeros."""

    def __init__(self, params: Params, alpha: int, outputs: int) -> None:
        self.params, self._outputs = params, outputs
        # Shifted to the top of a word, a product mod 2^64 is one mod 2^p.
        self._alpha = np.uint64((alpha << params.guard_bits) % 2**64)
        self._inverse = np.uint64((pow(alpha, -1, 2**64) << (64 - params.plain_bits)) % 2**64)

    def apply(self, x: Fixed, pads: Words, u: Words | None, b: Bytes) -> Words:
        """Fill `b` with a row of bytes for each of `x`, and return u·x. `pads` is R + e."""
        sums, width = np.empty((len(x), 2), np.uint64), self.params.word_bytes
        _apply(x, None, 0.0, None, self._alpha, pads, u, width, b, sums)
        return sums

    def apply_to_floats(
        self, x: Array, codec: Codec, pads: Words, u: Words, b: Bytes
    ) -> tuple[Words, Floats]:
        """As `apply`, for rows that are encoded on the way. Also returns their units."""
        sums, row_units = np.empty((len(x), 2), np.uint64), np.empty(len(x))
        norm, width = self.params.input_norm, self.params.word_bytes
        _apply(x, codec.factors, norm, row_units, self._alpha, pads, u, width, b, sums)
        return sums, row_units

    def remove(self, z: Bytes, pads: Words, r: Words | None) -> tuple[Integers, Words]:
        """y and r·y, from the rows of bytes `z`. `pads` is W·R."""
        y, sums = np.empty((len(z), self._outputs), np.int64), np.empty((len(z), 2), np.uint64)
        _remove(z, pads, self._inverse, *self._sizes, r, None, None, 1.0, y, sums)
        return y, sums

    def remove_to_floats(
        self, z: Bytes, pads: Words, r: Words, codec: Codec, row_units: Floats, out: Array
    ) -> Words:
        """As `remove`, but y is decoded into `out`, which may leave off filler rows."""
        sums, grid = np.empty((len(z), 2), np.uint64), max(codec.grid, 1.0)
        _remove(z, pads, self._inverse, *self._sizes, r, row_units, codec.units, grid, out, sums)
        return sums

    @property
    def _sizes(self) -> tuple[int, int, int]:
        return self.params.reply_bytes, self.params.word_bits, self.params.plain_bits


def mask_at(level: int, keys: Keys, params: Params, outputs: int) -> Mask:
    """Below level 2 there are no pads, and α alone would hide next to nothing. So it is 1."""
    return Mask(params, keys.alpha if level >= 2 else 1, outputs)


# Numba compiles these anew for each argument that is None, and drops the branches on it.
@kernel
def _apply(
    x: Array,
    factors: Floats | None,
    norm: float,
    row_units: Floats | None,
    alpha: np.uint64,
    pads: Words,
    u: Words | None,
    width: int,
    b: Bytes,
    sums: Words,
) -> None:
    wide_vectors()
    inputs = x.shape[1]
    no_pad = np.zeros(0 if pads.shape[0] else inputs, np.uint64)
    unpacked = np.empty(0 if width == 8 else inputs, np.uint64)
    scaled, gain = np.empty(0 if factors is None else inputs), 0.0
    for t in range(x.shape[0]):
        row, pad = x[t], pads[t] if pads.shape[0] else no_pad
        words = b[t].view(np.uint64) if width == 8 else unpacked
        if factors is not None and row_units is not None:
            row_units[t], gain = measure_row(row, factors, norm, scaled)
        first = second = np.uint64(0)
        for start in range(0, inputs, SPAN):
            prefetch_span(pad, start + AHEAD, 8)
            prefetch_span(words, start + AHEAD, 8)
            prefetch_span(row, inputs + start, x.itemsize)  # the next row
            for j in span(start, inputs):
                value = (
                    np.uint64(row[j]) if factors is None else np.uint64(rounded(scaled[j], gain))
                )
                words[j] = alpha * value + pad[j]
                if u is not None:
                    first += u[0, j] * value
                    second += u[1, j] * value
        sums[t, 0], sums[t, 1] = first, second
        if width < 8:
            pack_into(words, width, b[t])


@kernel
def _remove(
    z: Bytes,
    pads: Words,
    inverse: np.uint64,
    width: int,
    word_bits: int,
    plain_bits: int,
    r: Words | None,
    row_units: Floats | None,
    units: Floats | None,
    grid: float,
    y: Array,
    sums: Words,
) -> None:
    wide_vectors()
    outputs = y.shape[1]
    to_top, spare = np.uint64(64 - word_bits), np.uint64(64 - plain_bits)
    half = np.uint64(1) << np.uint64(63 - plain_bits)
    no_pad = np.zeros(0 if pads.shape[0] else outputs, np.uint64)
    words, filler, per_grid = np.empty(outputs, np.uint64), np.empty(outputs, y.dtype), 1 / grid
    for t in range(z.shape[0]):
        unpack_into(z[t], width, words)
        row, pad = y[t] if t < y.shape[0] else filler, pads[t] if pads.shape[0] else no_pad
        row_unit = 1.0 if row_units is None else row_units[t]
        first = second = np.uint64(0)
        for start in range(0, outputs, SPAN):
            prefetch_span(pad, start + AHEAD, 8)
            prefetch_span(row, start + AHEAD, y.itemsize)
            prefetch_span(z, (t + 1) * outputs + start, width)
            for i in span(start, outputs):
                nearest = (words[i] - (pad[i] << to_top) + half) >> spare
                value = np.int64(nearest * inverse) >> np.int64(spare)
                if r is not None:
                    first += r[0, i] * np.uint64(value)
                    second += r[1, i] * np.uint64(value)
                if units is None:
                    row[i] = value
                else:
                    row[i] = np.rint(value * per_grid) * grid * units[i] * row_unit
        sums[t, 0], sums[t, 1] = first, second
