"""Putting the mask on and taking it off.

b = 2^g · (α·x mod 2^p) + R + e            mod 2^word
y = α⁻¹ · round((z − W·R) / 2^g)           mod 2^p, centred

Memory is slower than this arithmetic. So each direction is one pass, which also takes the sums
that Freivalds' check compares and can turn floats into x, or y into floats.
"""

import numpy as np

from veilmul.secret.encoding import Scales
from veilmul.secret.lanes import LINE_BYTES, prefetch_line
from veilmul_common.fixedpoint import measure_row, rounded
from veilmul_common.jit import Array, Bytes, Floats, Words, inlined, kernel, wide_vectors
from veilmul_common.params import Params
from veilmul_common.words import pack_into, unpack_into

_SPAN, _AHEAD = 128, 512  # values


class Mask:
    """α and the word sizes. At levels 0 and 1, α is 1 and the pads have no rows."""

    def __init__(self, params: Params, alpha: int) -> None:
        self._params = params
        # Shifted to the top of a word, a product mod 2^64 is one mod 2^p.
        self._alpha = np.uint64((alpha << params.guard_bits) % 2**64)
        self._inverse = np.uint64((pow(alpha, -1, 2**64) << (64 - params.plain_bits)) % 2**64)

    def apply(
        self, x: Array, pads: Words, u: Words | None, b: Bytes, scales: Scales | None = None
    ) -> Words:
        """Fill `b` with a row of bytes for each of `x`, and return u·x. `pads` is R + e.

        `x` holds integers, or with `scales` floats, and then their row units are filled in.
        """
        sums, params = np.empty((len(x), 2), np.uint64), self._params
        factors, row_units = (scales.factors, scales.row_units) if scales else (None, None)
        _apply(
            x, factors, params.input_norm, row_units, self._alpha, pads, u,
            params.word_bytes, b, sums,
        )  # fmt: skip
        return sums

    def remove(
        self, z: Bytes, pads: Words, r: Words | None, y: Array, scales: Scales | None = None
    ) -> Words:
        """Fill `y` from the rows of bytes `z`, and return r·y. `pads` is W·R.

        `y` gets integers, or with `scales` floats. It may leave off filler rows.
        """
        sums, params = np.empty((len(z), 2), np.uint64), self._params
        _, row_units, units, grid = scales or (None, None, None, 1.0)
        _remove(
            z, params.reply_bytes, pads, self._inverse, params.word_bits, params.plain_bits,
            r, row_units, units, grid, y, sums,
        )  # fmt: skip
        return sums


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
        for start in range(0, inputs, _SPAN):
            _fetch(pad, start + _AHEAD, 8)
            _fetch(words, start + _AHEAD, 8)
            _fetch(row, inputs + start, x.itemsize)  # the next row
            for j in _span(start, inputs):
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
    width: int,
    pads: Words,
    inverse: np.uint64,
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
        for start in range(0, outputs, _SPAN):
            _fetch(pad, start + _AHEAD, 8)
            _fetch(row, start + _AHEAD, y.itemsize)
            _fetch(z, (t + 1) * outputs + start, width)
            for i in _span(start, outputs):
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


@inlined
def _span(start: int, count: int) -> range:
    return range(np.uint64(start), np.uint64(min(start + _SPAN, count)))  # unsigned vectorises


@inlined
def _fetch(array: Array, start: int, value_bytes: int) -> None:
    """Have a span of values on its way from memory. The CPU by itself looks too little ahead."""
    for line in range(_SPAN * value_bytes // LINE_BYTES):
        prefetch_line(array, start * value_bytes // LINE_BYTES + line)
