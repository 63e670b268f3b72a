"""Products of many polynomials with one ternary one, mod X^N + 1 and 2^64 or 2^88.

Polynomials are the columns of a word matrix. Two 32-bit limbs give the exact product. One limb
costs half as much and is off by about 2^17, which the guard bits absorb. Wide words have a third
limb, for their low halves.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from veilmul_common.arrays import Bytes, Floats, Noise, Words
from veilmul_common.jit import inlined, kernel, wide_vectors
from veilmul_common.jit.lanes import (
    LANES,
    POINT,
    aligned_empty,
    copy_line,
    load,
    store,
    stream_fence,
    stream_line,
    transpose_square,
)
from veilmul_common.jit.threads import share_out
from veilmul_common.protocol.params import RING_DEGREE, WIDE_BYTES
from veilmul_common.ring import fft, wide
from veilmul_common.ring.fft import PARTS, POINTS, ROOTS, Complex
from veilmul_common.sizes import ceil_div, round_up

APPROXIMATE, EXACT, WIDE = 1, 2, 3  # limbs
_TILES_AT_ONCE = 16
_CACHED_WORDS = 1 << 17  # a result that is no larger is left in the cache
_JOINED = PARTS * POINT  # the values that `fft.join_parts` gives at a time
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest integer in a float's low bits
_NO_NOISE = np.empty(0, np.int8)
_NO_LOWS = np.empty((0, 0), np.uint64)


def exact_limbs(word_bytes: int) -> int:
    return WIDE if word_bytes > 8 else EXACT


def padded(columns: int) -> int:
    """Columns are handled in whole tiles of LANES."""
    return round_up(columns, LANES)


def ternary_spectrum(ternary: NDArray[np.int8]) -> Complex:
    """A ternary polynomial's spectrum, with the inverse transform's factor taken out in advance."""
    points = np.zeros((POINTS, 2, LANES))
    points[:, :, 0] = ternary.reshape(2, POINTS).T
    fft.forward(points.reshape(-1), ROOTS)
    return np.ascontiguousarray(points[:, :, 0] / POINTS).view(np.complex128).ravel()


class Polynomials:
    """Polynomials that are filled in row by row, transformed once and multiplied many times."""

    def __init__(self, columns: int, limbs: int) -> None:
        self.columns = padded(columns)
        shape = (padded(columns) // LANES, limbs, POINTS * POINT)
        self._tiles: Floats = aligned_empty(shape, np.float64)

    @staticmethod
    def nbytes(columns: int, limbs: int) -> int:
        return padded(columns) * limbs * RING_DEGREE * 8

    def fill(self, first_row: int, words: Words) -> None:
        _fill(words, first_row, self._tiles, 0)

    def fill_from_bytes(self, first_row: int, raw: Bytes) -> None:
        """As `fill`, for rows of words that have 8 bytes, or with WIDE limbs 11."""
        if self._tiles.shape[1] == WIDE:
            lows, tops = wide.unpack(raw, WIDE_BYTES)
            _fill(tops, first_row, self._tiles, 0)
            _fill(lows, first_row, self._tiles, 2)
        else:
            self.fill(first_row, raw.view(np.uint64))

    def transform(self) -> None:
        spectra = self._tiles.reshape(-1, POINTS * POINT)

        def transform_some(indices: range) -> None:
            for index in indices:
                fft.forward(spectra[index], ROOTS)

        share_out(transform_some, len(spectra), grain=_TILES_AT_ONCE)

    def multiply(
        self,
        ternary: Complex,
        out: Words,
        first_column: int = 0,
        *,
        lows: Words = _NO_LOWS,
        noise: Callable[[int], Noise] | None = None,
    ) -> None:
        """Write the products, plus values from `noise(count)`, to as many columns as `out` has.

        `out` is `aligned_empty` and of `padded` width. If it has N/k rows, a power of two, it gets
        every k-th coefficient. Of wide words it gets the tops, and `lows`, of its shape, the rest.
        """
        first_tile = first_column // LANES
        tiles = self._tiles[: out.shape[1] // LANES - first_tile]

        def multiply_some(groups: range) -> None:
            work = _workspace(tiles.shape[1])
            for group in groups:
                start = group * _TILES_AT_ONCE
                some = tiles[start : start + _TILES_AT_ONCE]
                added = noise(len(some) * LANES * len(out)) if noise else _NO_NOISE
                _multiply(some, ternary, ROOTS, added, out, lows, first_tile + start, work)

        share_out(multiply_some, ceil_div(len(tiles), _TILES_AT_ONCE), grain=2)


def subtract_products(words: Words, ternaries: Complex, limbs: int) -> Words:
    """From each row `[top, bottom]`, with N words at the bottom, make `top − ternaries·bottom`."""
    result = np.empty((len(words), words.shape[1] - RING_DEGREE), np.uint64)
    tile = aligned_empty((1, limbs, POINTS * POINT), np.float64)
    columns = aligned_empty((RING_DEGREE, LANES), np.uint64)
    work = _workspace(limbs)
    _subtract_products(words, ternaries, ROOTS, _NO_NOISE, _NO_LOWS, result, tile, columns, work)
    return result


def _workspace(limbs: int) -> Floats:
    """For each limb, room for its points and then for some joined ones."""
    return aligned_empty((limbs, POINTS * POINT + _JOINED), np.float64)


@kernel
def _fill(words: Words, first_row: int, tiles: Floats, limb: int) -> None:
    """Fill that limb, or if it is the first of several, the first two."""
    wide_vectors()
    line, exact = np.empty(LANES, np.uint64), limb == 0 and tiles.shape[1] >= EXACT
    for tile in range(tiles.shape[0]):
        present = min(LANES, words.shape[1] - tile * LANES)
        line[:] = 0
        for t in range(words.shape[0]):
            row = first_row + t
            at = np.uint64(row % POINTS * POINT + row // POINTS * LANES)
            for lane in range(present):
                line[lane] = words[t, np.uint64(tile * LANES + lane)]
            for lane in range(LANES):
                word, place = line[lane], at + np.uint64(lane)
                if exact:
                    # Centred limbs keep the products, and so the FFT's error, small.
                    tiles[tile, 0, place] = np.int32(word)
                    tiles[tile, 1, place] = np.int32((word + np.uint64(1 << 31)) >> np.uint64(32))
                else:
                    tiles[tile, limb, place] = np.int64(word)


@kernel
def _multiply(
    tiles: Floats,
    ternary: Complex,
    roots: Complex,
    noise: Noise,
    out: Words,
    out_lows: Words,
    first_tile: int,
    work: Floats,
) -> None:
    wide_vectors()
    count, lines, limbs = out.shape[0] // 2, out.shape[1] // LANES, tiles.shape[1]
    size, twiddles, cached = count // PARTS, fft.joining_twiddles(roots), out.size <= _CACHED_WORDS
    first, second, third = work[0], work[min(1, limbs - 1)], work[limbs - 1]
    joined, joined_second = first[POINTS * POINT :], second[POINTS * POINT :]
    words, lows = np.empty(_JOINED, np.uint64), np.empty(_JOINED, np.uint64)
    lowest = lows if limbs == WIDE else words
    for tile in range(tiles.shape[0]):
        for limb in range(limbs):
            _invert_parts(tiles[tile, limb], ternary, roots, size, work[limb])
        for at in range(size):
            fft.join_parts(first, at, size, twiddles, joined)
            if limbs >= EXACT:
                fft.join_parts(second, at, size, twiddles, joined_second)
                for i in range(_JOINED):
                    words[i] = _nearest(joined[i]) + (_nearest(joined_second[i]) << np.uint64(32))
            else:
                for i in range(_JOINED):
                    words[i] = _wrapped(joined[i])
            if limbs == WIDE:
                fft.join_parts(third, at, size, twiddles, joined)
                for i in range(_JOINED):
                    lows[i] = _nearest(joined[i])
            if noise.size:
                start = np.uint64((tile * size + at) * _JOINED)
                for i in range(_JOINED):
                    lowest[i] += np.uint64(noise[start + np.uint64(i)])
            first_line = at * lines + first_tile + tile
            if limbs == WIDE:
                for i in range(_JOINED):
                    lows[i], words[i] = wide.carried(lows[i], words[i])
                _write_joined(lows, out_lows, first_line, size * lines, count * lines, cached)
            _write_joined(words, out, first_line, size * lines, count * lines, cached)
    stream_fence()


@inlined
def _write_joined(
    words: Words, out: Words, first_line: int, to_part: int, to_imaginary: int, cached: bool
) -> None:
    """`words` has a line of real parts and then one of imaginary parts, for each part in turn."""
    for n in range(2 * PARTS):
        line = first_line + n // 2 * to_part + n % 2 * to_imaginary
        if cached:
            copy_line(out, line, words, n)
        else:
            stream_line(out, line, words, n)


@inlined
def _invert_parts(
    spectrum: Floats, ternary: Complex, roots: Complex, size: int, work: Floats
) -> None:
    """Multiply by the ternary polynomial, fold to `PARTS * size` points, and begin the inverse."""
    group = POINTS // (PARTS * size)
    for part in range(PARTS):
        for point in range(part * size, (part + 1) * size):
            total = load(spectrum, point * group) * ternary[np.uint64(point * group)]
            for at in range(point * group + 1, (point + 1) * group):
                total = total + load(spectrum, at) * ternary[np.uint64(at)]
            store(work, point, total)
        fft.invert_part(work, part, size, roots, spectrum, 2 * (part + 1) * size * group)


@inlined
def _nearest(value: float) -> np.uint64:
    """The nearest integer to a value below 2^51, mod 2^64."""
    return np.float64(value + _ROUNDER).view(np.uint64) - np.float64(_ROUNDER).view(np.uint64)


@inlined
def _wrapped(value: float) -> np.uint64:
    """Any value mod 2^64, to the nearest 2^14."""
    turns = value * 2.0**-64
    return _nearest((turns - np.rint(turns)) * 2.0**50) << np.uint64(14)


@kernel
def _subtract_products(
    stacked: Words,
    ternaries: Complex,
    roots: Complex,
    no_noise: Noise,
    no_lows: Words,
    result: Words,
    tile: Floats,
    columns: Words,
    work: Floats,
) -> None:
    """Eight rows at a time, which are turned into the columns of one tile and back."""
    wide_vectors()
    outputs, rows = result.shape[1], np.zeros((LANES, RING_DEGREE), np.uint64)
    for first in range(0, stacked.shape[0], LANES):
        present = min(LANES, stacked.shape[0] - first)
        for lane in range(present):
            bottom, row = stacked[first + lane, outputs:], rows[lane]
            for t in range(RING_DEGREE):
                row[t] = bottom[t]
        for t in range(0, RING_DEGREE, LANES):
            transpose_square(columns, (t * LANES, LANES), rows, (t, RING_DEGREE))
        _fill(columns, 0, tile, 0)
        for limb in range(tile.shape[1]):
            fft.forward(tile[0, limb], roots)
        for block in range(ternaries.shape[0]):
            _multiply(tile, ternaries[block], roots, no_noise, columns, no_lows, 0, work)
            for t in range(0, RING_DEGREE, LANES):
                transpose_square(rows, (t, RING_DEGREE), columns, (t * LANES, LANES))
            start, stop = block * RING_DEGREE, min((block + 1) * RING_DEGREE, outputs)
            for lane in range(present):
                top, row = stacked[first + lane, start:stop], rows[lane]
                target = result[first + lane, start:stop]
                for t in range(target.size):
                    target[t] = top[t] - row[t]
