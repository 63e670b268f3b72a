"""Secret randomness: AES-256-CTR under keys from the operating system. Nothing can be seeded."""

import os

import numpy as np
from numpy.typing import NDArray

from veilmul_common.arrays import Bytes, Noise, Words
from veilmul_common.jit import kernel, wide_vectors
from veilmul_common.jit.lanes import popcount
from veilmul_common.protocol.keystream import KEY_BYTES, Keystream
from veilmul_common.protocol.params import NOISE_BITS, RING_DEGREE

_NOISE_BATCH = 1 << 15  # values whose random bytes stay in cache
_HIGH_MASK = (1 << (2 * NOISE_BITS - 32)) - 1


def fresh_key() -> bytes:
    return os.urandom(KEY_BYTES)


def uniform_words(rows: int, columns: int) -> Words:
    return Keystream(fresh_key(), through_gcm=True).words(rows, columns)


def ternary() -> NDArray[np.int8]:
    """A polynomial with coefficients uniform over {-1, 0, 1}."""
    draws = np.empty(0, np.uint8)
    while draws.size < RING_DEGREE:
        draws = np.frombuffer(os.urandom(RING_DEGREE + 256), np.uint8)
        draws = draws[draws < 255]  # 255 values divide evenly by three
    return (draws[:RING_DEGREE] % 3).astype(np.int8) - 1


def noise(count: int) -> Noise:
    """Centred binomial values."""
    values = np.empty(count, np.int8)
    stream = Keystream(fresh_key(), through_gcm=True)
    bits = np.empty(6 * min(count, _NOISE_BATCH), np.uint8)
    for start in range(0, count, _NOISE_BATCH):
        stream.fill(bits)
        _count_bits(bits, values[start : start + _NOISE_BATCH])
    return values


@kernel
def _count_bits(bits: Bytes, values: Noise) -> None:
    wide_vectors()
    # 21 bits minus 21 bits is distributed exactly as 42 bits minus 21.
    low = bits[: 4 * values.size].view(np.uint32)
    high = bits[4 * values.size : 6 * values.size].view(np.uint16)
    for i in range(values.size):
        values[i] = popcount(low[i]) + popcount(np.uint16(high[i] & _HIGH_MASK)) - NOISE_BITS
