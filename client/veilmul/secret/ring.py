"""Products of many polynomials with one ternary secret, in Z_2^64[X]/(X^N + 1).

Polynomials are the columns of a word matrix. Two 32-bit limbs give the exact product. One limb
costs half as much and is off by about 2^17, which the guard bits absorb.
"""

import numpy as np
from numpy.typing import NDArray

from veilmul.parallel import share_out
from veilmul.secret import entropy, fft
from veilmul.secret.entropy import Noise
from veilmul.secret.fft import POINTS, ROOTS, Complex
from veilmul.secret.lanes import (
    LANES,
    POINT,
    aligned_empty,
    load,
    store,
    stream_fence,
    stream_line,
)
from veilmul_common.jit import Floats, Words, kernel
from veilmul_common.params import RING_DEGREE

EXACT, APPROXIMATE = 2, 1  # limbs
_TILES_AT_ONCE = 16


def padded(columns: int) -> int:
    """Columns are handled in whole tiles of LANES."""
    return -(-columns // LANES) * LANES


def secret_spectrum(secret: NDArray[np.int8]) -> Complex:
    """The spectrum of a secret, with the inverse transform's factor taken out in advance."""
    points = np.zeros((POINTS, 2, LANES))
    points[:, :, 0] = secret.reshape(2, POINTS).T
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
        _fill(words, first_row, self._tiles)

    def transform(self) -> None:
        spectra = self._tiles.reshape(-1, POINTS * POINT)

        def transform_some(indices: range) -> None:
            for index in indices:
                fft.forward(spectra[index], ROOTS)

        share_out(transform_some, len(spectra), grain=_TILES_AT_ONCE)

    def multiply(self, secret: Complex, out: Words, first_column: int = 0, *, noisy: bool) -> None:
        """Write the products, with fresh noise if `noisy`, to as many columns as `out` has.

        `out` is `aligned_empty` and of `padded` width. If it has N/k rows, a power of two, it gets
        every k-th coefficient.
        """
        first_tile = first_column // LANES
        tiles = self._tiles[: out.shape[1] // LANES - first_tile]

        def multiply_some(groups: range) -> None:
            work, words = _workspace()
            for group in groups:
                start = group * _TILES_AT_ONCE
                some = tiles[start : start + _TILES_AT_ONCE]
                noise = entropy.noise(len(some) * LANES * len(out) if noisy else 0)
                _multiply(some, secret, ROOTS, noise, out, first_tile + start, work, words)

        share_out(multiply_some, -(-len(tiles) // _TILES_AT_ONCE), grain=2)


def subtract_products(words: Words, secrets: Complex, limbs: int) -> Words:
    """From each row `[top, bottom]`, with N words at the bottom, make `top − secrets·bottom`."""
    result = np.empty((len(words), words.shape[1] - RING_DEGREE), np.uint64)
    tile = aligned_empty((1, limbs, POINTS * POINT), np.float64)
    _subtract_products(words, secrets, ROOTS, result, tile, *_workspace())
    return result


def _workspace() -> tuple[Floats, Words]:
    space = aligned_empty((2, POINTS * POINT), np.float64)
    return space[0], space[1].view(np.uint64)


@kernel
def _fill(words: Words, first_row: int, tiles: Floats) -> None:
    for tile in range(tiles.shape[0]):
        for t in range(words.shape[0]):
            row = first_row + t
            at = row % POINTS * POINT + row // POINTS * LANES
            for lane in range(LANES):
                column = tile * LANES + lane
                word = words[t, column] if column < words.shape[1] else np.uint64(0)
                if tiles.shape[1] == EXACT:
                    # Centred limbs keep the products, and so the FFT's error, small.
                    tiles[tile, 0, at + lane] = np.int32(word)
                    high = (word + np.uint64(1 << 31)) >> np.uint64(32)
                    tiles[tile, 1, at + lane] = np.int32(high)
                else:
                    tiles[tile, 0, at + lane] = np.int64(word)


@kernel
def _tile_product(
    tile: Floats, secret: Complex, roots: Complex, count: int, work: Floats, words: Words
) -> None:
    """Fill `words` with `count` folded points of one tile's product."""
    group = POINTS // count
    for limb in range(tile.shape[0]):
        spectrum = tile[limb]
        for point in range(count):
            total = load(spectrum, point * group) * secret[point * group]
            for at in range(point * group + 1, (point + 1) * group):
                total = total + load(spectrum, at) * secret[at]
            store(work, point, total)
        fft.inverse(work, count, roots)
        if tile.shape[0] == APPROXIMATE:
            for i in range(count * POINT):
                # Halved before converting, since +2^63 itself is no int64.
                wrapped = work[i] - 2.0**64 * np.rint(work[i] * 2.0**-64)
                words[i] = np.uint64(np.int64(wrapped * 0.5)) << np.uint64(1)
        elif limb == 0:
            for i in range(count * POINT):
                words[i] = np.int64(np.rint(work[i]))
        else:
            for i in range(count * POINT):
                words[i] += np.uint64(np.int64(np.rint(work[i]))) << np.uint64(32)


@kernel
def _multiply(
    tiles: Floats,
    secret: Complex,
    roots: Complex,
    noise: Noise,
    out: Words,
    first_tile: int,
    work: Floats,
    words: Words,
) -> None:
    count, lines = out.shape[0] // 2, out.shape[1] // LANES
    size = count * POINT
    for tile in range(tiles.shape[0]):
        _tile_product(tiles[tile], secret, roots, count, work, words)
        if noise.size:
            tile_noise = noise[tile * size : (tile + 1) * size]
            for i in range(size):
                words[i] += np.uint64(tile_noise[i])
        for point in range(count):
            stream_line(out, point * lines + first_tile + tile, words, 2 * point)
            stream_line(out, (point + count) * lines + first_tile + tile, words, 2 * point + 1)
    stream_fence()


@kernel
def _subtract_products(
    stacked: Words,
    secrets: Complex,
    roots: Complex,
    result: Words,
    tile: Floats,
    work: Floats,
    words: Words,
) -> None:
    outputs = result.shape[1]
    for first in range(0, stacked.shape[0], LANES):
        rows = stacked[first : first + LANES]
        _fill(rows[:, outputs:].T, 0, tile)
        for limb in range(tile.shape[1]):
            fft.forward(tile[0, limb], roots)
        for block in range(secrets.shape[0]):
            _tile_product(tile[0], secrets[block], roots, POINTS, work, words)
            start = block * RING_DEGREE
            for t in range(min(RING_DEGREE, outputs - start)):
                at = t % POINTS * POINT + t // POINTS * LANES
                for lane in range(rows.shape[0]):
                    result[first + lane, start + t] = rows[lane, start + t] - words[at + lane]
