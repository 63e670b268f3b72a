"""Putting the mask on and taking it off.

visible matrix   b = 2^g · (α·x mod 2^p) + R + e     y = α⁻¹ · round((z − W·R) / 2^g)
hidden matrix    b = α · (2^g·x + R + e)             y = round((z − W̃·R) / 2^(g+h))

b is mod 2^word, and y is mod 2^p and centred. Inside the word, α would multiply a hidden matrix's
noise. So there it is outside, and `hiding.py` takes it off z while it decrypts.

Memory is slower than this arithmetic. So each direction is one pass, which also takes the sums
that Freivalds' check compares and can turn floats into x, or y into floats.
"""

from typing import NamedTuple

import numpy as np

from veilmul.secret.encoding import Codec
from veilmul.secret.keys import Keys
from veilmul.secret.pads.stock import Pads
from veilmul_common.arrays import Array, Bytes, Fixed, Floats, Integers, Words
from veilmul_common.jit import kernel, wide_vectors
from veilmul_common.jit.spans import AHEAD, SPAN, prefetch_span, span
from veilmul_common.protocol.fixedpoint import measure_row, rounded
from veilmul_common.protocol.params import INPUT_NORM, Params
from veilmul_common.protocol.words import pack_into, unpack_into
from veilmul_common.ring import wide


class _Reading(NamedTuple):
    """How a reply's word, once it is at the top of 64 bits, becomes a result."""

    width: int
    pad_shift: np.uint64
    centring: np.uint64  # half a unit, to round, and half of what a cut reply drops
    spare: np.uint64  # the bits below the plaintext
    inverse: np.uint64


class Mask:
    """The factor α and the word sizes of one product. Pads that have no rows stand for zeros."""

    def __init__(self, params: Params, alpha: int, outputs: int) -> None:
        self.params, self._outputs = params, outputs
        inside, outside = (1, alpha) if params.matrix_guard_bits else (alpha, 1)
        self.outside_inverse = pow(outside, -1, 2**params.word_bits)
        self._outside = np.uint64(outside) if params.matrix_guard_bits else None
        # From here on a wide word counts as its top 64 bits. Its low half is the input's guard.
        bits = min(params.word_bits, 64)
        input_guard = params.input_guard_bits - (params.word_bits - bits)
        # Shifted to the top of a word, a product mod 2^64 is one mod 2^p.
        self._inside = np.uint64((inside << input_guard) % 2**64)
        width, spare = min(params.reply_bytes, 8), 64 - params.plain_bits
        half_of_cut = 1 << (63 - 8 * width) if 8 * width < bits else 0
        self._reading = _Reading(
            width=width,
            pad_shift=np.uint64(64 - bits),
            centring=np.uint64((1 << (spare - 1)) + half_of_cut),
            spare=np.uint64(spare),
            inverse=np.uint64((pow(inside, -1, 2**64) << spare) % 2**64),
        )

    def apply(self, x: Fixed, pads: Pads, u: Words | None, b: Bytes) -> Words:
        """Fill `b` with a row of bytes for each of `x`, and return u·x."""
        return self._apply(x, None, None, pads, u, b)

    def apply_to_floats(
        self, x: Array, codec: Codec, pads: Pads, u: Words, b: Bytes
    ) -> tuple[Words, Floats]:
        """As `apply`, for rows that are encoded on the way. Also returns their units."""
        row_units = np.empty(len(x))
        return self._apply(x, codec.factors, row_units, pads, u, b), row_units

    def remove(self, z: Bytes, pads: Words, r: Words | None) -> tuple[Integers, Words]:
        """y and r·y, from the rows of bytes `z`. `pads` is W·R."""
        y = np.empty((len(z), self._outputs), np.int64)
        return y, _remove(z, pads, self._reading, r, None, None, y)

    def remove_to_floats(
        self, z: Bytes, pads: Words, r: Words, codec: Codec, row_units: Floats, out: Array
    ) -> Words:
        """As `remove`, but y is decoded into `out`, which may leave off filler rows."""
        return _remove(z, pads, self._reading, r, row_units, codec.units, out)

    def _apply(
        self,
        x: Array,
        factors: Floats | None,
        row_units: Floats | None,
        pads: Pads,
        u: Words | None,
        b: Bytes,
    ) -> Words:
        lows, width = pads.input_lows if self.params.is_wide else None, self.params.word_bytes
        return _apply(
            x, factors, row_units, self._inside, self._outside, pads.inputs, lows, u, width, b
        )


def mask_at(level: int, keys: Keys, params: Params, outputs: int) -> Mask:
    """Below level 2 there are no pads, and α alone would hide next to nothing. So it is 1."""
    return Mask(params, keys.alpha if level >= 2 else 1, outputs)


# Numba compiles these anew for each argument that is None, and drops the branches on it.
@kernel
def _apply(
    x: Array,
    factors: Floats | None,
    row_units: Floats | None,
    inside: np.uint64,
    outside: np.uint64 | None,
    pads: Words,
    pad_lows: Words | None,
    u: Words | None,
    width: int,
    b: Bytes,
) -> Words:
    wide_vectors()
    inputs, sums = x.shape[1], np.empty((x.shape[0], 2), np.uint64)
    no_pad = np.zeros(0 if pads.shape[0] else inputs, np.uint64)
    unpacked = np.empty(0 if width == 8 else inputs, np.uint64)
    lows = np.empty(0 if pad_lows is None else inputs, np.uint64)
    scaled, gain = np.empty(0 if factors is None else inputs), 0.0
    for t in range(x.shape[0]):
        row, pad = x[t], pads[t] if pads.shape[0] else no_pad
        words = b[t].view(np.uint64) if width == 8 else unpacked
        if factors is not None and row_units is not None:
            row_units[t], gain = measure_row(row, factors, INPUT_NORM, scaled)
        first = second = np.uint64(0)
        for start in range(0, inputs, SPAN):
            prefetch_span(pad, start + AHEAD, 8)
            prefetch_span(words, start + AHEAD, 8)
            prefetch_span(row, inputs + start, x.itemsize)  # the next row
            if pad_lows is not None:
                prefetch_span(pad_lows[t], start + AHEAD, 8)
            for j in span(start, inputs):
                value = (
                    np.uint64(row[j]) if factors is None else np.uint64(rounded(scaled[j], gain))
                )
                word = inside * value + pad[j]
                if outside is not None:
                    if pad_lows is None:
                        word *= outside
                    else:
                        by_low, by_top = wide.split(outside)
                        lows[j], word = wide.times(by_low, by_top, pad_lows[t, j], word)
                words[j] = word
                if u is not None:
                    first += u[0, j] * value
                    second += u[1, j] * value
        sums[t, 0], sums[t, 1] = first, second
        if pad_lows is not None:
            wide.pack_into(lows, words, b[t])
        elif width < 8:
            pack_into(words, width, b[t])
    return sums


@kernel
def _remove(
    z: Bytes,
    pads: Words,
    reading: _Reading,
    r: Words | None,
    row_units: Floats | None,
    units: Floats | None,
    y: Array,
) -> Words:
    wide_vectors()
    width, pad_shift, centring, spare, inverse = reading
    outputs, sums = y.shape[1], np.empty((z.shape[0], 2), np.uint64)
    no_pad = np.zeros(0 if pads.shape[0] else outputs, np.uint64)
    words, filler = np.empty(outputs, np.uint64), np.empty(outputs, y.dtype)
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
                nearest = (words[i] - (pad[i] << pad_shift) + centring) >> spare
                value = np.int64(nearest * inverse) >> np.int64(spare)
                if r is not None:
                    first += r[0, i] * np.uint64(value)
                    second += r[1, i] * np.uint64(value)
                if units is None:
                    row[i] = value
                else:
                    row[i] = value * units[i] * row_unit
        sums[t, 0], sums[t, 1] = first, second
    return sums
