"""Arithmetic on wide words, mod 2^88.

A wide word is held in two 64-bit halves: its low 24 bits, and its top 64. Cut so, a product takes
only wrapping 64-bit multiplications, which vectorise. A 64-bit word can stand in for one as a top
with a low of zero, which is the word times 2^24.
"""

from typing import Any, NamedTuple

import numpy as np

from veilmul_common.arrays import Bytes, Integers, Words
from veilmul_common.jit import inlined, kernel, wide_vectors
from veilmul_common.jit.shuffles import byte_merger
from veilmul_common.protocol.params import WIDE_BYTES

LOW_BITS = 8 * WIDE_BYTES - 64
_LOW_BYTES = LOW_BITS // 8
_SHIFT, _MASK = np.uint64(LOW_BITS), np.uint64((1 << LOW_BITS) - 1)
_PIECE = 512  # words that are unpacked at a time, and stay in the first-level cache

Halves = tuple[np.uint64, np.uint64]


class WideWords(NamedTuple):
    """An array of wide words, as two arrays of the same shape."""

    lows: Words
    tops: Words

    @classmethod
    def of(cls, words: Words) -> "WideWords":
        """The same numbers as some 64-bit words."""
        return cls(words & _MASK, words >> _SHIFT)

    def plus(self, integers: Integers) -> "WideWords":
        lows = self.lows.view(np.int64) + integers
        return WideWords(
            lows.view(np.uint64) & _MASK, self.tops + (lows >> LOW_BITS).view(np.uint64)
        )


def halves(number: int) -> Halves:
    return np.uint64(number % 2**LOW_BITS), np.uint64((number >> LOW_BITS) % 2**64)


@inlined
def split(word: np.uint64) -> Halves:
    """The same number as a 64-bit word."""
    return word & _MASK, word >> _SHIFT


@inlined
def carried(low: np.uint64, top: np.uint64) -> Halves:
    """The word whose low half has grown past its 24 bits, or gone below zero."""
    return low & _MASK, top + np.uint64(np.int64(low) >> LOW_BITS)


@inlined
def times(a_low: np.uint64, a_top: np.uint64, b_low: np.uint64, b_top: np.uint64) -> Halves:
    low, top = _uncarried(a_low, a_top, b_low, b_top)
    return carried(low, top)


@inlined
def _uncarried(a_low: np.uint64, a_top: np.uint64, b_low: np.uint64, b_top: np.uint64) -> Halves:
    """A product whose low half has up to 48 bits, so that thousands can be added before a carry."""
    low = (a_low & _MASK) * (b_low & _MASK)  # the masks allow a quicker instruction
    return low, a_low * b_top + a_top * (b_low + (b_top << _SHIFT))


# Eight words take 88 bytes, which are handled as two vectors of 64 that overlap.
_GROUP = 8
_SECOND = _GROUP * WIDE_BYTES - 64  # where the second vector starts


def _packer(start: int) -> Any:
    """From eight lows and eight tops, to the packed bytes from `start` on."""
    places = (divmod(at, WIDE_BYTES) for at in range(start, start + 64))
    return byte_merger(
        [8 * n + (at if at < _LOW_BYTES else 64 + at - _LOW_BYTES) for n, at in places]
    )


def _unpacker(first_byte: int) -> Any:
    """From both vectors, to the eight bytes of each word from `first_byte` on."""
    places = (at // 8 * WIDE_BYTES + first_byte + at % 8 for at in range(64))
    return byte_merger([place if place < 64 else 64 + place - _SECOND for place in places])


_pack_first, _pack_second = _packer(0), _packer(_SECOND)
_unpack_bottoms, _unpack_tops = _unpacker(0), _unpacker(_LOW_BYTES)


@kernel
def pack_into(lows: Words, tops: Words, raw: Bytes) -> None:
    """Write eleven little-endian bytes for each word."""
    wide_vectors()
    grouped = tops.size - tops.size % _GROUP
    for j in range(0, grouped, _GROUP):
        _pack_first(raw, WIDE_BYTES * j, lows, j, tops, j)
        _pack_second(raw, WIDE_BYTES * j + _SECOND, lows, j, tops, j)
    for j in range(grouped, tops.size):
        for byte in range(_LOW_BYTES):
            raw[WIDE_BYTES * j + byte] = lows[j] >> np.uint64(8 * byte)
        for byte in range(8):
            raw[WIDE_BYTES * j + _LOW_BYTES + byte] = tops[j] >> np.uint64(8 * byte)


@kernel
def unpack_into(raw: Bytes, width: int, lows: Words, tops: Words) -> None:
    """Read words of `width` bytes, which is 8 or 11."""
    wide_vectors()
    if width == 8:
        words = raw[: 8 * tops.size].view(np.uint64)
        for j in range(tops.size):
            lows[j], tops[j] = 0, words[j]
        return
    grouped = tops.size - tops.size % _GROUP
    for j in range(0, grouped, _GROUP):
        _unpack_bottoms(lows, j, raw, WIDE_BYTES * j, raw, WIDE_BYTES * j + _SECOND)
        _unpack_tops(tops, j, raw, WIDE_BYTES * j, raw, WIDE_BYTES * j + _SECOND)
    for j in range(grouped, tops.size):
        lows[j] = tops[j] = 0
        for byte in range(8):
            lows[j] |= np.uint64(raw[WIDE_BYTES * j + byte]) << np.uint64(8 * byte)
            tops[j] |= np.uint64(raw[WIDE_BYTES * j + _LOW_BYTES + byte]) << np.uint64(8 * byte)
    for j in range(lows.size):
        lows[j] &= _MASK


def pack(words: WideWords) -> Bytes:
    """A row of bytes for each row of words."""
    raw = np.empty((len(words.tops), words.tops.shape[1] * WIDE_BYTES), np.uint8)
    pack_into(words.lows.ravel(), words.tops.ravel(), raw.reshape(-1))
    return raw


def unpack(raw: Bytes, width: int) -> WideWords:
    lows, tops = np.empty((2, len(raw), raw.shape[1] // width), np.uint64)
    unpack_into(raw.ravel(), width, lows.reshape(-1), tops.reshape(-1))
    return WideWords(lows, tops)


@kernel
def combine_rows(vectors: WideWords, first_row: int, raw: Bytes, width: int) -> Words:
    """`vectors[:, first_row:] @ words`, as lows and then tops."""
    wide_vectors()
    columns = raw.shape[1] // width
    sums = np.zeros((2, len(vectors.lows), columns), np.uint64)
    lows, tops = np.empty(columns, np.uint64), np.empty(columns, np.uint64)
    for i in range(len(raw)):
        unpack_into(raw[i], width, lows, tops)
        for v in range(len(vectors.lows)):
            by_low, by_top = vectors.lows[v, first_row + i], vectors.tops[v, first_row + i]
            sum_lows, sum_tops = sums[0, v], sums[1, v]
            for j in range(columns):
                low, top = _uncarried(by_low, by_top, lows[j], tops[j])
                sum_lows[j], sum_tops[j] = carried(sum_lows[j] + low, sum_tops[j] + top)
    return sums


@kernel
def project_rows(
    raw: Bytes, width: int, vectors: WideWords, factor: Halves, scaled: Words
) -> Words:
    """`words @ vectors.T`, as a low and a top for each row and vector.

    In the same pass, `scaled` gets the top of each word times `factor`, unless it is empty.
    """
    wide_vectors()
    columns = raw.shape[1] // width
    sums = np.zeros((len(raw), len(vectors.lows), 2), np.uint64)
    lows, tops = np.empty(_PIECE, np.uint64), np.empty(_PIECE, np.uint64)
    for t in range(len(raw)):
        for start in range(0, columns, _PIECE):
            count = min(_PIECE, columns - start)
            unpack_into(raw[t, start * width :], width, lows[:count], tops[:count])
            for v in range(len(vectors.lows)):
                by_lows, by_tops = vectors.lows[v, start:], vectors.tops[v, start:]
                sum_low, sum_top = sums[t, v, 0], sums[t, v, 1]
                for j in range(count):
                    low, top = _uncarried(by_lows[j], by_tops[j], lows[j], tops[j])
                    sum_low += low
                    sum_top += top
                sums[t, v, 0], sums[t, v, 1] = carried(sum_low, sum_top)
            if scaled.size:
                target = scaled[t, start:]
                for j in range(count):
                    target[j] = times(factor[0], factor[1], lows[j], tops[j])[1]
    return sums
