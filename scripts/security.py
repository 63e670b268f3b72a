"""Prints the table of security estimates in docs/threat-model.md.

The attack is the primal one: lattice reduction with BKZ finds the short vector that the secret and
the noise form. It succeeds once a block of β dimensions sees that vector's projection as unusually
short (Alkim, Ducas, Pöppelmann and Schwabe, 2016). The ternary secret is first scaled up to the
size of the noise, and the attacker uses as many samples as suit it best.
"""

import math

import numpy as np

from veilmul_common.protocol.params import (
    HIDDEN_LATTICE,
    NOISE_DEVIATION,
    RING_DEGREE,
    VISIBLE_LATTICE,
)

_SECRET_DEVIATION = math.sqrt(2 / 3)
_SIEVING_BITS = 0.292  # for each dimension of a block


def smallest_block(word_bits: int) -> tuple[int, int]:
    """The smallest β that succeeds, and the smallest lattice with which it does."""
    samples = np.arange(1, 4 * RING_DEGREE)
    dimensions = samples + RING_DEGREE + 1
    scaling = RING_DEGREE * math.log2(NOISE_DEVIATION / _SECRET_DEVIATION)
    volume_bits = (samples * word_bits + scaling) / dimensions
    for block in range(50, RING_DEGREE):
        shortest = block / (2 * math.pi * math.e) * (math.pi * block) ** (1 / block)
        root_hermite_bits = math.log2(shortest) / (2 * block - 2)
        visible_bits = (2 * block - dimensions) * root_hermite_bits + volume_bits
        enough = math.log2(NOISE_DEVIATION * math.sqrt(block)) <= visible_bits
        if enough.any():
            return block, int(dimensions[enough.argmax()])
    raise ArithmeticError("no block size succeeds")


def table_row(word_bits: int) -> str:
    block, dimension = smallest_block(word_bits)
    core = _SIEVING_BITS * block
    standard = core + 16.4 + math.log2(8 * dimension)
    return (
        f"| {RING_DEGREE} | {word_bits} | {block} | {math.floor(core)} | {math.floor(standard)} |"
    )


if __name__ == "__main__":
    for params in (VISIBLE_LATTICE, HIDDEN_LATTICE):
        print(table_row(params.word_bits))
