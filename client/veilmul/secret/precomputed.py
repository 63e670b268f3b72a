"""Precomputed pads: R from AES-256-CTR under a fresh key, and W·R by the client's own product."""

import numpy as np

from veilmul.secret import entropy
from veilmul.secret.pads import Pads
from veilmul_common.jit import Fixed, Words
from veilmul_common.keystream import Keystream

# A row's magnitudes sum to less than 2^30, so its product with a limb is exact in float64.
_LIMB_BITS = 22
_SLAB_VALUES = 1 << 21


class PrecomputedPads:
    smallest_block = 1
    largest_block = 256

    def __init__(self, matrix: Fixed, word_bits: int) -> None:
        self._matrix = matrix
        self._word_bits = word_bits

    def fill(self, pads: Pads) -> None:
        outputs, inputs = self._matrix.shape
        Keystream(entropy.fresh_key()).fill(pads.inputs)
        multiply(self._matrix, pads.inputs[:, :inputs], self._word_bits, pads.outputs[:, :outputs])


def multiply(matrix: Fixed, words: Words, word_bits: int, out: Words) -> None:
    """`out = words @ matrix.T`, exact in the low `word_bits` bits."""
    shifts = np.arange(0, word_bits, _LIMB_BITS, dtype=np.uint64)[:, None, None]
    limbs = ((words >> shifts) & np.uint64(2**_LIMB_BITS - 1)).view(np.int64).astype(np.float64)
    step = max(1, _SLAB_VALUES // matrix.shape[1])
    for start in range(0, len(matrix), step):
        slab = matrix[start : start + step].astype(np.float64)
        products = (limbs.reshape(-1, words.shape[1]) @ slab.T).astype(np.int64).view(np.uint64)
        products = products.reshape(len(shifts), len(words), -1)
        products <<= shifts
        products.sum(axis=0, out=out[:, start : start + step])
