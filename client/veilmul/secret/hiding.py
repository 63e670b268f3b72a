"""Hidden matrices: Ring-LWE encryption of each column, along the outputs.

The server stores the stack [W̃ + S·A ; A], with W̃ = 2^h·W + E, uniform A and a ternary S for each
N outputs. From its product z with b, z_top − S·z_bottom = W̃·b. The noise E stays in the guard
bits, so no result holds any of it: from results that did, a server could solve for S.
"""

from collections.abc import Iterator

import numpy as np

from veilmul.secret import entropy
from veilmul.secret.freivalds import StackCheck
from veilmul_common.arrays import Bytes, Fixed, Integers, Noise, Words
from veilmul_common.jit.lanes import aligned_empty
from veilmul_common.protocol.keystream import Keystream
from veilmul_common.protocol.params import RING_DEGREE, Params
from veilmul_common.protocol.wire import MatrixBlock
from veilmul_common.ring import polynomials, wide
from veilmul_common.sizes import ceil_div

_PANEL_COLUMNS = 32
_NO_VALUES = np.empty(0, np.uint8)


class HidingKey:
    """The secrets that encrypt one matrix, once. They live in memory only."""

    def __init__(self, outputs: int, inputs: int, params: Params, *, for_pads: bool) -> None:
        """`for_pads` says that hints or a dealer's replies are to be read."""
        self._params = params
        blocks = range(ceil_div(outputs, RING_DEGREE))
        self._s = np.array([polynomials.ternary_spectrum(entropy.ternary()) for _ in blocks])
        self._checks = [
            StackCheck(outputs + RING_DEGREE, inputs, params.word_bytes)
            for _ in range(2 if for_pads else 1)
        ]

    def encrypt(self, w: Fixed, noise: Noise) -> Iterator[MatrixBlock]:
        """The stack, in panels of columns and each panel from top to bottom."""
        for column in range(0, w.shape[1], _PANEL_COLUMNS):
            panel, row = np.s_[:, column : column + _PANEL_COLUMNS], 0
            noisy = (w[panel].astype(np.int64) << self._params.matrix_guard_bits) + noise[panel]
            for raw, seed in self._encrypt_panel(noisy):
                for check in self._checks:
                    check.absorb(raw, row, column)
                row += len(raw)
                yield MatrixBlock(
                    len(raw), noisy.shape[1], _NO_VALUES if seed else raw.ravel(), seed
                )

    def expect(self, sent: Bytes) -> Words:
        return self._checks[0].expect(sent)

    def decrypt(self, reply: Bytes, expected: Words, factor: int) -> Words:
        """The top 64 bits of W̃·b times `factor`, to within about 2^17, or IntegrityError."""
        # Checked before S touches it. Otherwise a server could add a ciphertext column to a reply
        # and read signs of W from whether the client accepts.
        z = self._checks[0].verified(reply, expected, factor)
        return polynomials.subtract_products(z, self._s, polynomials.APPROXIMATE)

    def decrypt_for_pads(self, reply: Bytes, sent: Bytes, *, exact: bool) -> Words:
        """As `decrypt`. This reply is kept and used later, so it must pass two checks."""
        z, _ = (check.verified(reply, check.expect(sent)) for check in self._checks)
        limbs = polynomials.EXACT if exact else polynomials.APPROXIMATE
        return polynomials.subtract_products(z, self._s, limbs)

    def _encrypt_panel(self, noisy: Integers) -> Iterator[tuple[Bytes, bytes]]:
        """Each block's rows of bytes. The last is A, which alone comes with a seed."""
        columns, width = noisy.shape[1], self._params.word_bytes
        seed = entropy.fresh_key()  # public, and so of no secret's making
        uniform = Keystream(seed).rows(RING_DEGREE, columns * width)
        a = polynomials.Polynomials(columns, polynomials.exact_limbs(width))
        a.fill_from_bytes(0, uniform)
        a.transform()
        lows, tops = aligned_empty((2, RING_DEGREE, a.columns), np.uint64)
        for block, s in enumerate(self._s):
            a.multiply(s, tops, lows=lows)
            plain = noisy[block * RING_DEGREE : (block + 1) * RING_DEGREE]
            used = np.s_[: len(plain), :columns]
            if self._params.is_wide:
                yield wide.pack(wide.WideWords(lows[used], tops[used]).plus(plain)), b""
            else:
                yield (tops[used] + plain.view(np.uint64)).view(np.uint8), b""
        yield uniform, seed
