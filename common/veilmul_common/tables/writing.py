"""Writing results: whole or not at all, never over an input, and with text that stays text."""

import csv
import os
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import openpyxl
import pandas as pd
from openpyxl.cell import WriteOnlyCell

from veilmul_common.errors import InputError
from veilmul_common.files import replacing
from veilmul_common.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TABLE_SUFFIXES = (".csv", ".xlsx", ".parquet")

_FORMULA_STARTS = ("=", "+", "-", "@")
_SHEET_ROWS, _SHEET_COLUMNS = 1 << 20, 1 << 14


def check_output(path: Path, suffixes: Collection[str], inputs: Iterable[Path] = ()) -> None:
    """Call before the work starts, so that a slip in the name does not cost the result."""
    shown = printable(path)
    if path.exists() and any(given.exists() and path.samefile(given) for given in inputs):
        raise InputError(f"{shown} is an input, and would be overwritten. Choose another name")
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{shown}: the name must end in one of {', '.join(suffixes)}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"{shown}: expected a file in a folder that exists and can be written to")


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Write the columns, without the index, in the format that the suffix names."""
    check_output(path, TABLE_SUFFIXES)
    with replacing(path) as draft:
        match path.suffix.lower():
            case ".csv":
                _write_csv(frame, draft)
            case ".xlsx":
                _write_workbook(frame, draft)
            case _:
                frame.rename(columns=str).to_parquet(draft, index=False)


def write_figure(figure: "Figure", path: Path, *, dpi: int) -> None:
    # A user's names may be in a script that the font lacks. They come out as boxes.
    with replacing(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(draft, dpi=dpi)


def _write_csv(frame: pd.DataFrame, path: Path) -> None:
    def defused(cell: Any) -> Any:
        formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
        return f"'{cell}" if formula else cell

    safe = frame.apply(lambda cells: cells if cells.dtype.kind in "fiubM" else cells.map(defused))
    # All text is quoted: where the semicolon separates, "a;=b" would otherwise start a formula.
    safe.rename(columns=defused).to_csv(path, index=False, quoting=csv.QUOTE_NONNUMERIC)


def _write_workbook(frame: pd.DataFrame, path: Path) -> None:
    if len(frame) >= _SHEET_ROWS or frame.shape[1] > _SHEET_COLUMNS:
        raise InputError(f"{printable(path.name)}: too large for a sheet. Use .csv or .parquet")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return None if pd.isna(value) else value
        text = WriteOnlyCell(sheet, "\n".join(map(printable, value.split("\n"))))
        text.data_type = "s"  # openpyxl would take "=..." for a formula and "#N/A" for an error
        return text

    sheet.append([cell(str(name)) for name in frame.columns])
    for row in frame.itertuples(index=False, name=None):
        sheet.append([*map(cell, row)])
    book.save(path)
