"""For commands that read a table. Nothing here imports a library that an extra brings."""

import importlib.util
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from veilmul_common.errors import InputError

if TYPE_CHECKING:
    from veilmul_common.tables import Spelling

_TABLE_MODULES = ("pandas", "pyarrow", "openpyxl")
_EXTRAS = {
    "finance": ("scipy", "matplotlib"),
    "attention": ("pydantic",),
    "train": ("opacus", "sklearn", "matplotlib", "PIL"),
}


@dataclass(frozen=True)
class FileOptions:
    """Enough to read a table's cells as they are written."""

    sheet: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="The sheet to read. Repeat it for several workbooks."),
    ] = None
    encoding: Annotated[str, Option(help="Of CSV files.", show_default="utf-8")] = "utf-8-sig"

    @property
    def spelling(self) -> "Spelling":
        from veilmul_common.tables import Spelling

        return Spelling(sheets=self.sheet or (), encoding=self.encoding)


@dataclass(frozen=True)
class TableOptions(FileOptions):
    """And to read them as dates and numbers."""

    dates: Annotated[
        Literal["dmy", "mdy", "ymd"] | None, Option(help="The order, if a file leaves it unclear.")
    ] = None
    decimal: Annotated[
        Literal["point", "comma"] | None, Option(help="The mark, if a file leaves it unclear.")
    ] = None

    @property
    def spelling(self) -> "Spelling":
        return replace(super().spelling, dates=self.dates, decimal=self.decimal)


def require_extra(extra: str, *more: str) -> None:
    if not all(map(importlib.util.find_spec, (*_TABLE_MODULES, *_EXTRAS[extra], *more))):
        raise InputError(f"this command needs Veilmul's [{extra}] extra installed")
