"""The options of `Client.offload`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from veilmul.core.scheme import Precision
from veilmul.secret.pads.catalog import PadChoice
from veilmul.support.arguments import require_choice, require_flag
from veilmul_common.errors import InputError

Placement = Literal["auto", "all", "fastest"]


@dataclass(frozen=True)
class Options:
    """The options of `Client.offload`, once they have been checked."""

    placement: Placement = "auto"
    hide: bool = True
    pads: PadChoice = "auto"
    precision: Precision = "auto"
    keep_local: Sequence[str] = ()
    drop: Sequence[str] = ()
    fuse: bool = True

    def __post_init__(self) -> None:
        require_choice("placement", self.placement, Placement)
        require_choice("pads", self.pads, PadChoice)
        require_choice("precision", self.precision, Precision)
        require_flag("hide", self.hide)
        require_flag("fuse", self.fuse)
        for option, names in (("keep_local", self.keep_local), ("drop", self.drop)):
            if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
                raise InputError(f"{option}= must be a list of submodule names, got {names!r}")
