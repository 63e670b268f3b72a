"""Precomputed pads: R from AES-256-CTR under a fresh key, and W·R by the client's own product."""

from collections.abc import Callable

import numpy as np

from veilmul.secret import entropy
from veilmul.secret.pads import Pads, PadSource
from veilmul_common.jit import Fixed, Floats, Words
from veilmul_common.keystream import Keystream

# A row's magnitudes sum to less than 2^30, so its product with a limb is exact in float64.
_LIMB_BITS = 22
_SLAB_VALUES = 1 << 21


class PrecomputedPads(PadSource):
    def __init__(self, product: Callable[[Words], Words], outputs: int, inputs: int) -> None:
        super().__init__(outputs, inputs)
        self._product = product

    def fill(self, pads: Pads) -> None:
        Keystream(entropy.fresh_key()).fill(pads.inputs)
        pads.outputs[:, : self.outputs] = self._product(pads.inputs[:, : self.inputs])


def multiply(matrix: Fixed, words: Words, word_bits: int) -> Words:
    """`words @ matrix.T`, exact in the low `word_bits` bits."""
    limbs = split_limbs(words, word_bits)
    stacked = limbs.reshape(-1, words.shape[1])
    sums = np.empty((len(stacked), len(matrix)))
    step = max(1, _SLAB_VALUES // matrix.shape[1])
    for slab in (slice(start, start + step) for start in range(0, len(matrix), step)):
        sums[:, slab] = stacked @ matrix[slab].astype(np.float64).T
    return join_limbs(sums.reshape(len(limbs), len(words), -1))


def split_limbs(words: Words, word_bits: int) -> Floats:
    shifts = np.arange(0, word_bits, _LIMB_BITS, dtype=np.uint64)[:, None, None]
    return ((words >> shifts) & np.uint64(2**_LIMB_BITS - 1)).view(np.int64).astype(np.float64)


def join_limbs(sums: Floats) -> Words:
    words = sums.astype(np.int64).view(np.uint64)
    for place in range(1, len(words)):
        words[0] += words[place] << np.uint64(place * _LIMB_BITS)
    return words[0]
