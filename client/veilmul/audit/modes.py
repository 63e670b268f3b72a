"""Every way that a product can run, and connecting through the taps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, get_args

import veilmul
from veilmul.audit.tap import Tap
from veilmul.client import session_of
from veilmul.core.session import Session, SessionOptions
from veilmul.secret.pads.catalog import SOURCES, PadChoice
from veilmul.secret.pads.source import NoPads, PadSource
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.protocol.params import Params


class Mode(NamedTuple):
    """A protection level together with a source of pads."""

    level: int
    pads: PadChoice = "auto"

    @property
    def has_dealer(self) -> bool:
        return any(source.needs_dealer for source in SOURCES if source.name == self.pads)

    def __str__(self) -> str:
        return f"level {self.level}" + (f", {self.pads} pads" if self.level >= 2 else "")


_SOURCES: dict[str, type[PadSource]] = {source.name: source for source in SOURCES}
_SOURCES[NoPads.name] = NoPads
_CHOICES: list[PadChoice] = [pads for pads in get_args(PadChoice) if pads != "auto"]
MODES = [Mode(0), Mode(1), *(Mode(level, pads) for level in (2, 3) for pads in _CHOICES)]

USER, DEVICE = "audit.user", "audit-laptop"


@dataclass(frozen=True)
class Stage:
    """The two taps that an audit's clients connect through."""

    server: Tap
    dealer: Tap

    def connect(self, mode: Mode) -> veilmul.Client:
        dealer = self.dealer.endpoint if mode.has_dealer else None
        return veilmul.connect(
            **vars(self.server.endpoint), level=mode.level, dealer=dealer, user=USER, device=DEVICE
        )

    def connect_with(self, kind: Callable[[SessionOptions], Session], mode: Mode) -> veilmul.Client:
        """A client whose session is of a kind that only an audit has any use for."""
        with self.connect(mode) as ordinary:
            options = session_of(ordinary).options
        return veilmul.Client(kind(options), pb.DescribeRequest())


def params_in(mode: Mode) -> Params:
    """Of a matrix that is uploaded in a mode with named pads."""
    return _SOURCES[mode.pads].params(hidden=mode.level == 3)


def params_of(matrix: veilmul.Matrix) -> Params:
    return _SOURCES[matrix.pads].params(hidden=matrix.hidden)


class Claim(NamedTuple):
    """A statement that the audit tests, and whether it held."""

    text: str
    holds: bool
