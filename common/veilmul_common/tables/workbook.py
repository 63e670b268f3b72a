"""Excel workbooks."""

import contextlib
import warnings
import zipfile
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl

from veilmul_common.errors import InputError
from veilmul_common.tables.grid import Grid, gather, require_bytes
from veilmul_common.tables.names import listed, name_key, quoted


def read_sheets(path: Path, source: str, wanted: Sequence[str]) -> list[Grid]:
    """The sheets that are named in `wanted`, or else all visible ones."""
    try:
        with zipfile.ZipFile(path) as archive:
            require_bytes(source, sum(member.file_size for member in archive.infolist()))
        with (
            warnings.catch_warnings(action="ignore"),  # of styles and other things not read here
            contextlib.closing(
                openpyxl.load_workbook(path, read_only=True, data_only=True)
            ) as book,
        ):
            sheets = _choose(book.worksheets, source, wanted)
            if len(book.worksheets) == 1:
                return [_read_sheet(sheets[0], source)]
            return [_read_sheet(s, f"{source}, sheet {quoted(s.title)}") for s in sheets]
    except (InputError, OSError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise InputError(f"{source}: this is no readable .xlsx workbook ({error!r})") from None


def _choose(sheets: list[Any], source: str, wanted: Sequence[str]) -> list[Any]:
    if not wanted or len(sheets) == 1:
        return [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    keys = set(map(name_key, wanted))
    if named := [sheet for sheet in sheets if name_key(sheet.title) in keys]:
        return named
    titles = listed(sheet.title for sheet in sheets)
    raise InputError(f"{source}: there is no sheet {listed(wanted)}, only {titles}")


def _read_sheet(sheet: Any, source: str) -> Grid:
    sheet.reset_dimensions()  # many programs state the size of a sheet wrongly
    places, stored = array("q"), array("d")

    def records() -> Iterator[tuple[int, list[str]]]:
        for row, values in enumerate(sheet.iter_rows(values_only=True), 1):
            for column, value in enumerate(values):
                if type(value) in (int, float):
                    places.extend((row, column))
                    stored.append(value)
            yield row, ["" if value is None else str(value) for value in values]

    grid = gather(source, records())
    rows, columns = np.array(places, np.int64).reshape(-1, 2).T
    at = np.searchsorted(grid.rows, rows), columns
    numbers = np.full(grid.texts.shape, np.nan)
    numbers[at], grid.texts[at] = stored, ""
    return replace(grid, numbers=numbers, lengths=np.full(*grid.texts.shape))
