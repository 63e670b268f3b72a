"""For commands that read a table. Nothing here imports a library that an extra brings."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

if TYPE_CHECKING:
    from veilmul_common.tables import Spelling


@dataclass(frozen=True)
class FileOptions:
    """The options for reading a table's cells as they are written."""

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
    """`FileOptions`, and those for reading cells as dates and numbers."""

    dates: Annotated[
        Literal["dmy", "mdy", "ymd"] | None, Option(help="The order, if a file leaves it unclear.")
    ] = None
    decimal: Annotated[
        Literal["point", "comma"] | None, Option(help="The mark, if a file leaves it unclear.")
    ] = None

    @property
    def spelling(self) -> "Spelling":
        return replace(super().spelling, dates=self.dates, decimal=self.decimal)
