"""The protocol's steps for a convolution, where one row is one whole sample."""

import numpy as np

from veilmul.secret.encoding import NO_UNITS, Codec, EncodedRows, Integers, decode_block
from veilmul.secret.freivalds import Check, combine_rows
from veilmul.secret.precomputed import join_limbs, split_limbs
from veilmul_common.fixedpoint import Encoded
from veilmul_common.geometry import Geometry
from veilmul_common.jit import Array, Fixed, Floats, Words, kernel, wide_vectors
from veilmul_common.samples import encode_samples

_POSITIONS_AT_ONCE = 1024  # whose sums stay in the first-level cache


class SampleCodec(Codec):
    def __init__(self, kernel_codec: Codec, geometry: Geometry) -> None:
        # The kernel's factors repeat for each tap; groups have none of their own.
        factors = np.resize(kernel_codec.factors, geometry.in_channels)
        units, rest_units = kernel_codec.units, kernel_codec.rest_units
        super().__init__(kernel_codec.params, factors, units, rest_units, hidden=False)
        self._geometry = geometry

    def fixed(self, rows: Array, factors: Floats, *, keep_rest: bool) -> Encoded:
        norm = self.params.input_norm
        return encode_samples(rows, factors, norm, self._geometry, keep_rest=keep_rest)

    def scales(self, rows: int) -> None:
        return None

    def decode(self, products: list[Integers], rows: EncodedRows, out: Array) -> None:
        # Each sample is decoded as a block with a row for each channel, so the roles swap.
        main, of_sample_rest, of_kernel_rest = (
            block.reshape(len(block), len(self.units), -1) for block in self.split(products, rows)
        )
        positions = main.shape[2]
        for n, target in enumerate(out.reshape(len(out), len(self.units), positions)):
            units = np.full(positions, rows.units[n])
            rest_units = np.full(positions, rows.rest_units[n]) if self.high else NO_UNITS
            decode_block(
                main[n], of_kernel_rest[n], of_sample_rest[n],
                self.units, self.rest_units, units, rest_units, 0.0, target,
            )  # fmt: skip


class SampleCheck:
    """r runs over output channels, so u is a kernel with two of them. Every position is checked."""

    def __init__(self, check: Check, geometry: Geometry) -> None:
        self._r, self._geometry = check.r, geometry
        self._taps, self._corners = geometry.tap_offsets, geometry.corner_offsets
        by_group = check.u.reshape(2, geometry.groups, len(self._taps), -1)
        self._u = by_group.transpose(1, 3, 2, 0).reshape(geometry.in_channels, -1, 2).copy()

    def expect(self, inputs: Array) -> Words:
        geometry = self._geometry
        maps = inputs.reshape(len(inputs), geometry.in_channels, *geometry.size)
        sums = np.zeros((len(maps), 2, self._corners[-1] + 1), np.uint64)
        _convolve_two(maps, self._u, self._taps, *geometry.padding, sums)
        return sums[:, :, self._corners]

    def project(self, outputs: Integers) -> Words:
        """What `expect` gave, if the outputs are right."""
        maps = outputs.reshape(len(outputs), self._r.shape[1], -1)
        return np.array([combine_rows(self._r, sample) for sample in maps])


def convolve(matrix: Fixed, words: Words, word_bits: int, geometry: Geometry) -> Words:
    """The client's own product for samples of words, exact in the low `word_bits` bits."""
    groups, in_group = geometry.groups, geometry.in_channels // geometry.groups
    by_tap = matrix.reshape(groups, len(matrix) // groups, -1, in_group).transpose(2, 0, 1, 3)
    limbs = split_limbs(words, word_bits)
    maps = limbs.reshape(len(limbs), len(words), groups, in_group, *geometry.size)
    sums: Array = np.zeros(())
    for weights, seen in zip(by_tap, geometry.taps(maps), strict=True):
        product = weights.astype(np.float64) @ seen.reshape(*seen.shape[:4], -1)
        sums = np.add(product, sums, out=product)
    return join_limbs(sums.reshape(len(limbs), len(words), -1))


@kernel
def _convolve_two(maps: Fixed, u: Words, taps: Array, top: int, left: int, sums: Words) -> None:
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
                    seen, (of_first, of_second) = flat[start + taps[tap] :], u[c, tap]
                    for at in range(first.size):
                        first[at] += of_first * seen[at]
                        second[at] += of_second * seen[at]
