"""How a matrix runs."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from veilmul.secret.pads.source import PadSource
from veilmul_common.protocol.geometry import Geometry
from veilmul_common.protocol.params import Params
from veilmul_common.protocol.shapes import ProductShape

Precision = Literal["auto", "standard", "high"]


@dataclass(frozen=True)
class Scheme:
    """All that is decided about a matrix before it is set up: sizes, pads and precision."""

    shape: ProductShape
    pads: PadSource
    high: bool

    @property
    def params(self) -> Params:
        return self.pads.params(hidden=self.shape.hidden)

    def at(self, geometry: Geometry) -> Self:
        """A kernel's scheme for samples of one size."""
        return replace(self, shape=self.shape.at(geometry))
