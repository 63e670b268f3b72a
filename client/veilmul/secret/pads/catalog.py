"""Every source of pads."""

from typing import Literal

from veilmul.secret.pads.dealt import DealerPads
from veilmul.secret.pads.lattice import LatticePads
from veilmul.secret.pads.precomputed import PrecomputedPads
from veilmul.secret.pads.source import PadSource

PadChoice = Literal["auto", "lattice", "precomputed", "dealer"]

SOURCES: tuple[type[PadSource], ...] = (DealerPads, LatticePads, PrecomputedPads)
"""In the order that "auto" tries them. The last one suits every product."""
