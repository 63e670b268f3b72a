"""What a finance command returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class CommandReport:
    """A command's result, ready for each way of delivering it."""

    summary: list[tuple[str, str]]
    """Labelled lines above the table."""
    shown: "pd.DataFrame"
    table: "pd.DataFrame"
    """For --output, and under `table_key` in the JSON."""
    table_key: str
    facts: dict[str, Any]
    """The rest of the JSON."""
    figure: "Callable[[ModuleType], Figure]"
    """Is given `finance.plots`, which is slow to import."""
    notes: Sequence[str] = ()
