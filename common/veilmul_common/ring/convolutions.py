"""Exact convolutions of integer kernels and words, mod 2^64, on the CPU."""

import numpy as np

from veilmul_common.arrays import Array, Fixed, Words
from veilmul_common.jit import kernel, wide_vectors
from veilmul_common.protocol.geometry import Geometry
from veilmul_common.ring.matrices import join_limbs, split_limbs

_POSITIONS_AT_ONCE = 1024  # whose sums stay in the first-level cache


def convolve(matrix: Fixed, words: Words, word_bits: int, geometry: Geometry) -> Words:
    """The kernel `matrix` over samples of words, exact in the low `word_bits` bits."""
    groups, in_group = geometry.groups, geometry.in_channels // geometry.groups
    by_tap = matrix.reshape(groups, len(matrix) // groups, -1, in_group).transpose(2, 0, 1, 3)
    limbs = split_limbs(words, word_bits)
    maps = limbs.reshape(len(limbs), len(words), groups, in_group, *geometry.size)
    sums: Array = np.zeros(())
    for of_tap, seen in zip(by_tap, geometry.taps(maps), strict=True):
        product = of_tap.astype(np.float64) @ seen.reshape(*seen.shape[:4], -1)
        sums = np.add(product, sums, out=product)
    return join_limbs(sums.reshape(len(limbs), len(words), -1))


class ChannelPair:
    """A kernel of words that has two output channels, laid out to be run over many samples."""

    def __init__(self, rows: Words, geometry: Geometry) -> None:
        """Each of the two rows has every group's weights, one group after another."""
        self._geometry = geometry
        self._taps, self._corners = geometry.tap_offsets, geometry.corner_offsets
        by_group = rows.reshape(2, geometry.groups, len(self._taps), -1)
        self._weights = by_group.transpose(1, 3, 2, 0).reshape(geometry.in_channels, -1, 2).copy()

    def convolve(self, samples: Array) -> Words:
        """Of shape (samples, 2, positions)."""
        geometry = self._geometry
        maps = samples.reshape(len(samples), geometry.in_channels, *geometry.size)
        sums = np.zeros((len(maps), 2, self._corners[-1] + 1), np.uint64)
        _convolve_two(maps, self._weights, self._taps, *geometry.padding, sums)
        return sums[:, :, self._corners]


@kernel
def _convolve_two(
    maps: Array, weights: Words, taps: Array, top: int, left: int, sums: Words
) -> None:
    """Sums for a patch at every place of the padded, flattened channel: long, simple loops."""
    wide_vectors()
    height, width = maps.shape[2:]
    padded = np.zeros((height + 2 * top, width + 2 * left), np.uint64)
    flat = padded.reshape(-1)
    for n in range(maps.shape[0]):
        for c in range(maps.shape[1]):
            for down in range(height):
                source, target = maps[n, c, down], padded[top + down, left:]
                for across in range(width):
                    target[across] = source[across]
            for start in range(0, sums.shape[2], _POSITIONS_AT_ONCE):
                first = sums[n, 0, start : start + _POSITIONS_AT_ONCE]
                second = sums[n, 1, start : start + _POSITIONS_AT_ONCE]
                for tap in range(taps.size):
                    seen, (of_first, of_second) = flat[start + taps[tap] :], weights[c, tap]
                    for at in range(first.size):
                        first[at] += of_first * seen[at]
                        second[at] += of_second * seen[at]
