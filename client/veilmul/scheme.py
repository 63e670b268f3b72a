"""Choosing how a matrix runs: its pad source, its precision and whether it is hidden."""

from dataclasses import dataclass
from typing import Literal

from veilmul.secret.lattice import LatticePads
from veilmul.secret.pads import PadSource
from veilmul.secret.product import stored_outputs
from veilmul.secret.ring import EXACT, Polynomials
from veilmul_common.errors import InputError
from veilmul_common.params import HIDDEN, VISIBLE, VISIBLE_LATTICE, Params
from veilmul_common.sizes import size_text

PadChoice = Literal["auto", "lattice", "precomputed", "dealer"]
PadKind = Literal["none", "lattice", "precomputed", "dealer"]
Precision = Literal["auto", "standard", "high"]

# Lattice pads cost by the value and precomputed ones by the weight. From this many weights for each
# value of a row, the saving soon pays for the hint, which is far dearer for a hidden matrix.
_LATTICE_FROM = 96
_HIDDEN_LATTICE_FROM = 256
_KEPT_FOR_PADS = 1 / 5  # of the budget: in blocks of only a few rows, lattice pads are slow


@dataclass(frozen=True)
class Scheme:
    outputs: int
    inputs: int
    pads: PadKind
    hidden: bool
    high: bool

    @property
    def params(self) -> Params:
        return HIDDEN if self.hidden else VISIBLE_LATTICE if self.pads == "lattice" else VISIBLE

    @property
    def row_bytes(self) -> tuple[int, int]:
        """Bytes up and down for one row of one integer product."""
        returned = stored_outputs(self.outputs, hidden=self.hidden)
        return self.inputs * self.params.word_bytes, returned * self.params.reply_bytes

    @property
    def fixed_bytes(self) -> int:
        """Hints and the least room for pads, without the polynomials that all matrices share."""
        if self.pads == "none":
            return 0
        source = LatticePads if self.pads == "lattice" else PadSource
        hint = LatticePads.hint_bytes(self.outputs) if self.pads == "lattice" else 0
        return (1 + self.high) * (hint + source.least_bytes(self.outputs, self.inputs))


@dataclass
class Room:
    """What a client has left. Each choice takes its share, so that a whole model can be planned."""

    level: int
    has_dealer: bool
    limit: int
    left: int
    public_inputs: int  # how many inputs have their polynomials already

    def choose(
        self,
        outputs: int,
        inputs: int,
        pads: PadChoice = "auto",
        *,
        hide: bool = False,
        high: bool = False,
        convolution: bool = False,
    ) -> Scheme:
        hidden = hide and self.level == 3
        if self.level < 2:
            return Scheme(outputs, inputs, "none", hidden, high)
        if pads == "dealer" and not self.has_dealer:
            raise InputError('pads="dealer" needs a client that was connected with dealer=')
        if pads == "auto" and not self.has_dealer and not convolution:
            scheme = Scheme(outputs, inputs, "lattice", hidden, high)
            fits = self._needs(scheme) <= self.left - _KEPT_FOR_PADS * self.limit
            least = _HIDDEN_LATTICE_FROM if hidden else _LATTICE_FROM
            if fits and outputs * inputs >= least * (outputs + inputs):
                return self._take(scheme)
        if pads == "auto" or (pads == "lattice" and convolution):  # its hint would be huge
            pads = "dealer" if self.has_dealer else "precomputed"
        return self._take(Scheme(outputs, inputs, pads, hidden, high))

    def _needs(self, scheme: Scheme) -> int:
        new_inputs = max(0, scheme.inputs - self.public_inputs) if scheme.pads == "lattice" else 0
        return scheme.fixed_bytes + Polynomials.nbytes(new_inputs, EXACT)

    def _take(self, scheme: Scheme) -> Scheme:
        needed = self._needs(scheme)
        if needed > self.left:
            raise InputError(
                f"{scheme.pads} pads for {scheme.outputs:,} outputs and {scheme.inputs:,} inputs "
                f"need {size_text(needed)}, and memory= leaves {size_text(self.left)}. "
                "Raise it, or close other matrices."
            )
        self.left -= needed
        if scheme.pads == "lattice":
            self.public_inputs = max(self.public_inputs, scheme.inputs)
        return scheme
