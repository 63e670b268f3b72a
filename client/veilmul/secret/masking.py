"""Putting the mask on and taking it off.

b = 2^g · (α·x mod 2^p) + R + e            mod 2^word
y = α⁻¹ · round((z − W·R) / 2^g)           mod 2^p, centred
"""

import numpy as np
from numpy.typing import NDArray

from veilmul_common.jit import Bytes, Fixed, Words, kernel
from veilmul_common.params import Params
from veilmul_common.words import pack_into

Integers = NDArray[np.int64]


class Mask:
    """α and the word sizes. At levels 0 and 1, α is 1 and the pads have no rows."""

    def __init__(self, params: Params, alpha: int) -> None:
        self._params = params
        # Shifted to the top of a word, a product mod 2^64 is one mod 2^p.
        self._alpha = np.uint64((alpha << params.guard_bits) % 2**64)
        self._inverse = np.uint64((pow(alpha, -1, 2**64) << (64 - params.plain_bits)) % 2**64)

    def apply(self, x: Fixed, pads: Words) -> Bytes:
        """The bytes of b. `pads` is R + e."""
        width = self._params.word_bytes
        raw = np.empty((len(x), x.shape[1] * width), np.uint8)
        _apply(x, self._alpha, pads, width, raw)
        return raw.reshape(-1)

    def remove(self, z: Words, pads: Words) -> Integers:
        """Turn z, held at the top of its words, into y in place. `pads` is W·R."""
        _remove(z, pads, self._inverse, self._params.word_bits, self._params.plain_bits)
        return z.view(np.int64)


@kernel
def _apply(x: Fixed, alpha: np.uint64, pads: Words, width: int, raw: Bytes) -> None:
    words = np.empty(x.shape[1], np.uint64)
    for t in range(x.shape[0]):
        row = x[t]
        if pads.shape[0]:
            pad = pads[t]
            for j in range(row.size):
                words[j] = alpha * np.uint64(row[j]) + pad[j]
        else:
            for j in range(row.size):
                words[j] = alpha * np.uint64(row[j])
        pack_into(words, width, raw[t])


@kernel
def _remove(z: Words, pads: Words, inverse: np.uint64, word_bits: int, plain_bits: int) -> None:
    to_top, spare = np.uint64(64 - word_bits), np.uint64(64 - plain_bits)
    half = np.uint64(1) << np.uint64(63 - plain_bits)
    no_pad = np.zeros(0 if pads.shape[0] else z.shape[1], np.uint64)
    for t in range(z.shape[0]):
        row, pad = z[t], pads[t] if pads.shape[0] else no_pad
        for i in range(row.size):
            rounded = (row[i] - (pad[i] << to_top) + half) >> spare
            row[i] = np.int64(rounded * inverse) >> np.int64(spare)
