"""Finding the table in a file: the sheet, the header and the rows under it."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from veilmul_common.errors import InputError
from veilmul_common.tables.delimited import read_delimited, read_zipped
from veilmul_common.tables.grid import HEADER_WITHIN, Grid, Spelling, require_bytes
from veilmul_common.tables.names import count_matches, name_key, quoted
from veilmul_common.tables.parquet import read_parquet
from veilmul_common.tables.table import Table
from veilmul_common.tables.workbook import read_sheets
from veilmul_common.text import printable


def read_table(
    path: str | os.PathLike[str], expected: Iterable[object] = (), spelling: Spelling | None = None
) -> Table:
    """Read CSV (also zipped), .xlsx or Parquet.

    `expected` holds column names that are likely to be there. They tell the header from a title
    above it, and the right sheet from the others.
    """
    spelling, keys, source = spelling or Spelling(), set(map(name_key, expected)), printable(path)
    try:
        grids = [grid for grid in _read_grids(Path(path), source, keys, spelling) if grid.rows.size]
    except OSError as error:
        raise InputError(f"{source}: {error.strerror or error}") from None
    if not grids:
        raise InputError(f"{source}: the file is empty")
    grid = _choose_sheet(grids, keys)
    header = _find_header(grid, keys)
    names, body = grid.spelled(header, slice(None)), grid.take(slice(header + 1, None))
    table = Table(names, int(grid.rows[header]), body, spelling)
    _refuse_malformed(table)
    return table


def _read_grids(path: Path, source: str, keys: set[str], spelling: Spelling) -> list[Grid]:
    require_bytes(source, path.stat().st_size)
    match path.suffix.lower():
        case ".xlsx" | ".xlsm":
            return read_sheets(path, source, spelling.sheets)
        case ".parquet" | ".pq":
            return [read_parquet(path, source)]
        case ".zip":
            return [read_zipped(path, source, keys, spelling.encoding)]
        case ".xls" | ".xlsb" | ".ods" | ".numbers":
            raise InputError(f"{source}: save it as .xlsx or CSV first")
    return [read_delimited(path, source, keys, spelling.encoding)]


def _matches(grid: Grid, keys: set[str]) -> list[int]:
    top = range(min(len(grid.rows), HEADER_WITHIN))
    return [count_matches(grid.spelled(row, slice(None)), keys) if keys else 0 for row in top]


def _choose_sheet(grids: list[Grid], keys: set[str]) -> Grid:
    if len(grids) == 1:
        return grids[0]
    merits = [(min(grid.texts.shape) > 1, max(_matches(grid, keys))) for grid in grids]
    best = [grid for grid, merit in zip(grids, merits, strict=True) if merit == max(merits)]
    if len(best) > 1:
        raise InputError(
            f"{best[0].source} and {best[1].source} could both be meant. Name one with --sheet"
        )
    return best[0]


def _find_header(grid: Grid, keys: set[str]) -> int:
    """The row with most of the expected names, or else the first that is as wide as the data."""
    filled, matches = grid.filled(slice(HEADER_WITHIN)).sum(axis=1), _matches(grid, keys)
    # A header may leave an index unnamed, and a title fills one cell.
    usual = int(np.median(filled[len(filled) // 2 :]))
    wide = filled >= max(usual - 1, min(usual, 2))
    return max(
        range(len(filled)), key=lambda row: (matches[row], wide[row], not _is_detail(grid, row))
    )


def _is_detail(grid: Grid, row: int) -> bool:
    """Such as "Exported:,2024-01-05" above a table."""
    cells = [*filter(None, grid.spelled(row, slice(None)))]
    return len(cells) == 2 and cells[0].endswith(":")


def _refuse_malformed(table: Table) -> None:
    if all(re.fullmatch(r"[-+\d.,eE/ ]*\d|", name) for name in table.names) and table.names[0]:
        raise InputError(f"{table.place()}: the table must start with a row of column names")
    if not len(table):
        raise InputError(f"{table.place()}: there are no rows under the header")
    first_named = next((column for column, name in enumerate(table.names) if name), 0)
    for column in range(first_named + 1, len(table.names)):
        if table.names[column]:
            continue
        stray = np.flatnonzero(table.body.filled(columns=slice(column, column + 1)))
        if stray.size:
            raise InputError(
                f"{table.place(stray[0])}: {quoted(table.texts(column)[stray[0]])} is in column "
                f"{column + 1}, which has no name in row {table.header_row}. Name the column, or "
                "put quotation marks round a value that contains the separator"
            )
