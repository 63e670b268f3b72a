"""Exact products of integer matrices and words, mod 2^64, on the CPU."""

import numpy as np

from veilmul_common.arrays import Array, Floats, Words
from veilmul_common.jit import kernel, wide_vectors

# A row's magnitudes sum to less than 2^30, so its product with a limb is exact in float64.
_LIMB_BITS = 22
_SLAB_VALUES = 1 << 21


def multiply(matrix: Array, words: Words, word_bits: int) -> Words:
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


@kernel
def combine_rows(vectors: Words, matrix: Array) -> Words:
    """`vectors @ matrix` mod 2^64."""
    wide_vectors()
    sums = np.zeros((vectors.shape[0], matrix.shape[1]), np.uint64)
    for i in range(matrix.shape[0]):
        row = matrix[i]
        for v in range(vectors.shape[0]):
            weight, total = vectors[v, i], sums[v]
            for j in range(row.size):
                total[j] += weight * np.uint64(row[j])
    return sums


@kernel
def project_rows(rows: Array, vectors: Words) -> Words:
    """`rows @ vectors.T` mod 2^64, for two or three vectors."""
    wide_vectors()
    sums, last = np.empty((rows.shape[0], vectors.shape[0]), np.uint64), vectors.shape[0] - 1
    for t in range(rows.shape[0]):
        first = second = third = np.uint64(0)
        for j in range(rows.shape[1]):
            value = np.uint64(rows[t, j])
            first += vectors[0, j] * value
            second += vectors[1, j] * value
            third += vectors[last, j] * value
        sums[t, 0], sums[t, 1], sums[t, last] = first, second, third
    return sums
