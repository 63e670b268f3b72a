"""Lattice pads: secret-key Ring-LWE, with the polynomial running along the rows of the batch.

With a public polynomial a_j for each input and the hint h = W·a, one fresh ternary s gives a block
of pads R[t, j] = (a_j·s)[t] + e and their products (W·R)[t, i] = (h_i·s)[t], by FFT.
"""

import functools

import numpy as np

from veilmul.secret import entropy
from veilmul.secret.matrices import MatrixSecrets
from veilmul.secret.pads.source import BlockSizes, PadCosts, PadServers, PadSource
from veilmul.secret.pads.stock import PadMaker, Pads
from veilmul.support.budget import MemoryBudget
from veilmul_common.arrays import Bytes
from veilmul_common.protocol.params import (
    HIDDEN_LATTICE,
    RING_DEGREE,
    VISIBLE_LATTICE,
    Params,
)
from veilmul_common.protocol.shapes import ProductShape
from veilmul_common.protocol.wire import reply_rows
from veilmul_common.ring.polynomials import APPROXIMATE, Polynomials, ternary_spectrum
from veilmul_common.ring.uniform import PublicPolynomials

# These pads cost by the value and precomputed ones by the weight. From this many weights for each
# value of a row, the saving soon pays for the hint, which is far dearer for a hidden matrix.
_LEAST_WEIGHTS = 96
_LEAST_HIDDEN_WEIGHTS = 256


class LatticePads(PadSource):
    """The source for wide matrices on one server. Matrices of one word size share their a."""

    name = "lattice"
    needs_word_check = True

    def __init__(self, budget: MemoryBudget) -> None:
        super().__init__(budget)
        charge = functools.partial(budget.charge, fixed=True)
        self._a = {
            hidden: PublicPolynomials(
                entropy.fresh_key(), self.params(hidden=hidden).word_bytes, charge
            )
            for hidden in (False, True)
        }

    @staticmethod
    def params(*, hidden: bool) -> Params:
        return HIDDEN_LATTICE if hidden else VISIBLE_LATTICE

    def shared_memory(self, shape: ProductShape) -> int:
        a = self._a[shape.hidden]
        return a.memory_for(a.inputs)

    def supports(self, shape: ProductShape) -> bool:
        return not shape.is_kernel  # its hint would be huge

    def suits(self, shape: ProductShape, *, memory_to_spare: bool) -> bool:
        least = _LEAST_HIDDEN_WEIGHTS if shape.hidden else _LEAST_WEIGHTS
        # Without memory to spare, blocks have only a few rows, and are slow.
        return memory_to_spare and shape.weights >= least * (shape.outputs + shape.inputs)

    def blocks(self, shape: ProductShape) -> BlockSizes:
        # Any block reads all the spectra, which takes longer than the rest of a block of 128 rows.
        return BlockSizes(
            RING_DEGREE,
            smallest=16,
            least_ahead=128,
            most_ahead=RING_DEGREE,
            powers_of_two=True,
            wide=self.params(hidden=shape.hidden).is_wide,
        )

    def costs(self, shape: ProductShape) -> PadCosts:
        return PadCosts(
            hint_memory=Polynomials.nbytes(shape.outputs, APPROXIMATE),
            shared_memory=self._a[shape.hidden].memory_for(shape.inputs),
            setup_bytes=RING_DEGREE
            * shape.reply_words
            * self.params(hidden=shape.hidden).word_bytes,
            row_fft_values=shape.inputs + shape.outputs,
        )

    def set_up(self, shape: ProductShape, secrets: MatrixSecrets, servers: PadServers) -> PadMaker:
        a = self._a[shape.hidden].spectra(shape.inputs)
        hint = self._checked_hint(shape, secrets, servers)

        def make(pads: Pads) -> None:
            s, column = ternary_spectrum(entropy.ternary()), 0
            for run in a:
                run.multiply(s, pads.inputs, column, lows=pads.input_lows, noise=entropy.noise)
                column += run.columns
            hint.multiply(s, pads.outputs)

        return make

    def _checked_hint(
        self, shape: ProductShape, secrets: MatrixSecrets, servers: PadServers
    ) -> Polynomials:
        """Ask for h = W·a, an ordinary product at full width, and check it.

        Unchecked, a server could use one wrong matrix for hint and products, and learn from being
        accepted which features are zero.
        """
        a, params = self._a[shape.hidden], self.params(hidden=shape.hidden)
        hint = Polynomials(shape.outputs, APPROXIMATE)
        self._budget.charge(hint, self.costs(shape).hint_memory, fixed=True)

        def read(rows: range, reply: Bytes) -> None:
            raw = reply_rows(reply, len(rows), shape.reply_words * params.word_bytes)
            sent = a.coefficients(rows, range(shape.inputs))
            if secrets.hiding:
                h = secrets.hiding.decrypt_for_pads(raw, sent, exact=True)
            else:
                assert secrets.word_check is not None
                h = raw.view(np.uint64)
                secrets.word_check.verify(sent.view(np.uint64), h, params.word_bits, "a hint")
            hint.fill(rows.start, h)

        servers.multiply_seeded(a.seed, RING_DEGREE, read)
        hint.transform()
        return hint
