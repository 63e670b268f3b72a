"""For commands that read a table. Nothing here imports a library that an extra brings."""

import importlib.util
from typing import Annotated, Literal

from typer import Option

from veilmul_common.errors import InputError

TABLE_MODULES = ("pandas", "pyarrow", "openpyxl", "pydantic")

Dates = Annotated[
    Literal["dmy", "mdy", "ymd"] | None, Option(help="The order, if a file leaves it unclear.")
]
Decimal = Annotated[
    Literal["point", "comma"] | None, Option(help="The mark, if a file leaves it unclear.")
]
Sheets = Annotated[list[str] | None, Option("--sheet", help="The sheet to read in a workbook.")]
Encoding = Annotated[str, Option(help="Of CSV files.", show_default="utf-8")]
UTF_8 = "utf-8-sig"


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, (*TABLE_MODULES, *modules))):
        raise InputError(f"this command needs Veilmul's [{extra}] extra installed")
