"""Every way that a product can run, and connecting through the taps."""

from dataclasses import dataclass
from typing import NamedTuple

import veilmul
from veilmul.audit.tap import Tap
from veilmul.scheme import PadChoice


class Mode(NamedTuple):
    level: int
    pads: PadChoice = "auto"

    def __str__(self) -> str:
        return f"level {self.level}" + (f", {self.pads} pads" if self.level >= 2 else "")


_SOURCES: tuple[PadChoice, ...] = ("lattice", "precomputed", "dealer")
MODES = [Mode(0), Mode(1), *(Mode(level, pads) for level in (2, 3) for pads in _SOURCES)]

USER, DEVICE = "audit.user", "audit-laptop"


@dataclass(frozen=True)
class Stage:
    server: Tap
    dealer: Tap

    def connect(self, mode: Mode) -> veilmul.Client:
        dealer = self.dealer.endpoint if mode.pads == "dealer" else None
        return veilmul.connect(
            **vars(self.server.endpoint), level=mode.level, dealer=dealer, user=USER, device=DEVICE
        )


class Claim(NamedTuple):
    text: str
    holds: bool
