"""Choosing how a matrix runs: its pad source, its precision and whether it is hidden."""

from dataclasses import dataclass
from typing import Literal, get_args

from veilmul.secret.lattice import LatticePads
from veilmul.secret.pads import PadPool
from veilmul.secret.precomputed import PrecomputedPads
from veilmul.secret.product import stored_outputs
from veilmul.session import Session
from veilmul_common.errors import InputError
from veilmul_common.params import HIDDEN, VISIBLE, VISIBLE_LATTICE, Params
from veilmul_common.sizes import size_text

PadChoice = Literal["auto", "lattice", "precomputed"]
PadKind = Literal["none", "lattice", "precomputed"]
Precision = Literal["auto", "standard", "high"]

# Lattice pads cost by the value and precomputed ones by the weight. They break even at about this
# many weights for each value of a row, which is a 512 × 512 matrix.
_LATTICE_FROM = 256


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
        source = LatticePads if self.pads == "lattice" else PrecomputedPads
        hint = LatticePads.hint_bytes(self.outputs) if self.pads == "lattice" else 0
        return (1 + self.high) * (hint + PadPool.least_bytes(source, self.outputs, self.inputs))


def require_choice(name: str, value: object, choices: object) -> None:
    if not isinstance(value, str) or value not in get_args(choices):
        options = ", ".join(map(repr, get_args(choices)))
        raise InputError(f"{name}= must be one of {options}, got {value!r}")


def choose_scheme(
    session: Session, outputs: int, inputs: int, pads: PadChoice, *, hide: bool, high: bool
) -> Scheme:
    """Call under the session's set-up lock: room in the budget is made for the result."""
    hidden = hide and session.level == 3
    if session.level < 2:
        return Scheme(outputs, inputs, "none", hidden, high)
    kinds: list[PadKind] = [pads] if pads != "auto" else ["precomputed"]
    if pads == "auto" and outputs * inputs >= _LATTICE_FROM * (outputs + inputs):
        kinds.insert(0, "lattice")
    for kind in kinds:
        scheme = Scheme(outputs, inputs, kind, hidden, high)
        needed = scheme.fixed_bytes
        if kind == "lattice":
            needed += session.public.missing_bytes(inputs)
        if needed <= session.budget.beside_hints:
            session.budget.make_room(needed, prepared_too=False)
            session.budget.make_room(needed, prepared_too=True)
            return scheme
    raise InputError(
        f"{kind} pads for a {outputs:,} × {inputs:,} matrix need {size_text(needed)}, and memory= "
        f"leaves {size_text(session.budget.beside_hints)}. Raise it, or close other matrices."
    )
