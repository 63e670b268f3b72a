"""Hidden matrices: Ring-LWE encryption of each column, along the outputs.

The server stores the stack [W̃ + S·A ; A], with uniform A and a ternary S for each N outputs. From
its product z with b, z_top − S·z_bottom = W̃·b. The noise is in W̃ already: see `encoding.py`.
"""

from collections.abc import Iterator

import numpy as np

from veilmul.secret import entropy
from veilmul.secret.freivalds import Check
from veilmul_common.arrays import Bytes, Fixed, Words
from veilmul_common.jit.lanes import aligned_empty
from veilmul_common.protocol.params import RING_DEGREE
from veilmul_common.ring import polynomials
from veilmul_common.sizes import ceil_div

_PANEL_COLUMNS = 32


class HidingKey:
    """The secrets that encrypt one matrix, once. They live in memory only."""

    def __init__(self, outputs: int, inputs: int) -> None:
        blocks = ceil_div(outputs, RING_DEGREE)
        self._secrets = np.array(
            [polynomials.ternary_spectrum(entropy.ternary()) for _ in range(blocks)]
        )
        self._check = Check(outputs + RING_DEGREE, inputs, of_words=True)

    def encrypt(self, noisy: Fixed) -> Iterator[Words]:
        """The stack, in panels of columns and each panel from top to bottom."""
        for column in range(0, noisy.shape[1], _PANEL_COLUMNS):
            row = 0
            for part in self._encrypt_panel(noisy[:, column : column + _PANEL_COLUMNS]):
                self._check.absorb(part, row, column)
                row += len(part)
                yield part

    def expect(self, sent: Words) -> Words:
        return self._check.expect(sent)

    def decrypt(self, reply: Bytes, expected: Words, *, exact: bool) -> Words:
        stacked = reply.view(np.uint64)
        # Checked before S touches it. Otherwise a server could add a ciphertext column to a reply
        # and read signs of W from whether the client accepts.
        self._check.verify(stacked, expected, "a product with a hidden matrix")
        limbs = polynomials.EXACT if exact else polynomials.APPROXIMATE
        return polynomials.subtract_products(stacked, self._secrets, limbs)

    def _encrypt_panel(self, panel: Fixed) -> Iterator[Words]:
        columns = panel.shape[1]
        uniform = entropy.uniform_words(RING_DEGREE, columns)
        a = polynomials.Polynomials(columns, polynomials.EXACT)
        a.fill(0, uniform)
        a.transform()
        mask = aligned_empty((RING_DEGREE, a.columns), np.uint64)
        for block, secret in enumerate(self._secrets):
            a.multiply(secret, mask)
            plain = panel[block * RING_DEGREE : (block + 1) * RING_DEGREE]
            yield plain.astype(np.uint64) + mask[: len(plain), :columns]
        yield uniform
