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
from veilmul_common.arrays import Bytes, Words
from veilmul_common.protocol.params import HIDDEN, RING_DEGREE, VISIBLE_LATTICE, Params
from veilmul_common.protocol.shapes import ProductShape
from veilmul_common.protocol.wire import reply_rows
from veilmul_common.ring.polynomials import APPROXIMATE, EXACT, Polynomials, ternary_spectrum
from veilmul_common.ring.uniform import PublicPolynomials

# These pads cost by the value and precomputed ones by the weight. From this many weights for each
# value of a row, the saving soon pays for the hint, which is far dearer for a hidden matrix.
_LEAST_WEIGHTS = 96
_LEAST_HIDDEN_WEIGHTS = 256


class LatticePads(PadSource):
    """The source for wide matrices on one server. All of a client's matrices share its a."""

    name = "lattice"
    needs_hint_check = True

    def __init__(self, budget: MemoryBudget) -> None:
        super().__init__(budget)
        charge = functools.partial(budget.charge, fixed=True)
        self._a = PublicPolynomials(entropy.fresh_key(), charge)

    @staticmethod
    def params(*, hidden: bool) -> Params:
        return HIDDEN if hidden else VISIBLE_LATTICE

    @property
    def shared_memory(self) -> int:
        return Polynomials.nbytes(self._a.inputs, EXACT)

    def supports(self, shape: ProductShape) -> bool:
        return not shape.is_kernel  # its hint would be huge

    def suits(self, shape: ProductShape, *, memory_to_spare: bool) -> bool:
        least = _LEAST_HIDDEN_WEIGHTS if shape.hidden else _LEAST_WEIGHTS
        # Without memory to spare, blocks have only a few rows, and are slow.
        return memory_to_spare and shape.weights >= least * (shape.outputs + shape.inputs)

    def blocks(self, shape: ProductShape) -> BlockSizes:
        # Any block reads all the spectra, which takes longer than the rest of a block of 128 rows.
        return BlockSizes(
            RING_DEGREE, smallest=16, least_ahead=128, most_ahead=RING_DEGREE, powers_of_two=True
        )

    def costs(self, shape: ProductShape) -> PadCosts:
        return PadCosts(
            hint_memory=Polynomials.nbytes(shape.outputs, APPROXIMATE),
            shared_memory=Polynomials.nbytes(shape.inputs, EXACT),
            setup_bytes=RING_DEGREE * (shape.inputs + shape.reply_words) * 8,
            row_fft_values=shape.inputs + shape.outputs,
        )

    def set_up(self, shape: ProductShape, secrets: MatrixSecrets, servers: PadServers) -> PadMaker:
        a, hint = self._a.spectra(shape.inputs), self._checked_hint(shape, secrets, servers)

        def make(pads: Pads) -> None:
            s, column = ternary_spectrum(entropy.ternary()), 0
            for run in a:
                run.multiply(s, pads.inputs, column, noise=entropy.noise)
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
        check, hiding = secrets.hint_check, secrets.hiding
        assert check is not None
        hint = Polynomials(shape.outputs, APPROXIMATE)
        self._budget.charge(hint, self.costs(shape).hint_memory, fixed=True)

        def read(a: Words, first_row: int, reply: Bytes) -> None:
            raw = reply_rows(reply, len(a), 8 * shape.reply_words)
            h = hiding.decrypt(raw, hiding.expect(a), exact=True) if hiding else raw.view(np.uint64)
            check.verify(h, check.expect(a), "a hint")
            hint.fill(first_row, h)

        servers.multiply_words(RING_DEGREE, self._a.write_rows, read)
        hint.transform()
        return hint
