"""Reading prices, positions and covariances. docs/finance/input.md says what is accepted."""

import math
import os
import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import pandas as pd

from veilmul.finance.origin import remember
from veilmul_common.errors import InputError
from veilmul_common.tables import Spelling, Table, name_key, read_table
from veilmul_common.tables.dates import is_date

File = str | os.PathLike[str]

DATE_NAMES = ("date", "dates", "datum", "fecha", "datetime", "timestamp")
_ASSET_NAMES = ("asset", "ticker", "symbol")
_VALUE_NAMES = ("value", "market value")
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?")


def read_series(
    path: File, needed: Iterable[object] | None = None, spelling: Spelling | None = None
) -> pd.DataFrame:
    """Prices or returns: a date column and one column a series. Oldest first; gaps are NaN.

    Text where a number belongs is refused in the `needed` columns, and is a gap in the others.
    Without `needed`, it is refused in every column that holds any number.
    """
    keys = None if needed is None else set(map(name_key, needed))
    table = read_table(path, [*DATE_NAMES, *(keys or ())], spelling)
    dates = _date_column(table)
    columns = [column for column, name in enumerate(table.names) if name and column != dates]
    if not columns:
        raise InputError(f"{table.place()}: expected a date column and one column for each series")
    table = _without_remarks(table, dates, columns)
    days = table.dates(dates)
    _refuse_repeats(table, days)
    if keys is None:
        lenient = [column for column in columns if _is_prose(table, column)]
    else:
        lenient = [column for column in columns if name_key(table.names[column]) not in keys]
    frame = pd.DataFrame(
        table.numbers(columns, lenient=lenient),
        pd.DatetimeIndex(days, name="date"),
        [table.names[column] for column in columns],
    )
    remember(frame, table)
    return frame.sort_index()


def read_positions(path: File, spelling: Spelling | None = None) -> pd.Series:
    """The columns `asset` and `value`: what each holding is worth today, negative if short."""
    table = read_table(path, _ASSET_NAMES + _VALUE_NAMES, spelling)
    asset, value = table.column(*_ASSET_NAMES), table.column(*_VALUE_NAMES)
    table = without_filler(table, asset)
    _refuse_split_thousands(table, value)
    names, values = table.texts(asset, required=True), table.numbers([value], required=True)[:, 0]
    # Half a unit a row allows for rounded cells. A "Total" that is not the sum is a position.
    is_sum = math.isclose(values[-1], values[:-1].sum(), rel_tol=1e-9, abs_tol=len(values) / 2)
    if len(names) > 1 and _TOTAL.fullmatch(name_key(names[-1])) and is_sum:
        table, names, values = table.take(slice(-1)), names[:-1], values[:-1]
    positions = pd.Series(values, pd.Index(names, name="asset"), name="value")
    remember(positions, table)
    return positions


def _refuse_split_thousands(table: Table, column: int) -> None:
    """An unquoted 4,000 is two cells, and a spare column on the right would take the second."""
    if not table.body.comma_separated or column + 1 == len(table.names):
        return
    pairs = map(",".join, zip(table.texts(column), table.texts(column + 1), strict=True))
    both_numbers = {row: pair for row, pair in enumerate(pairs) if re.search(r"\d,[\d.]+$", pair)}
    split = [
        row
        for row, pair in both_numbers.items()
        if re.search(r"(?<![\d.])\d{1,3},\d{3}(\.\d*)?$", pair)
    ]
    if split and len(split) == len(both_numbers):  # or it is plainly a column of numbers
        raise InputError(
            f"{table.place(split[0], column)}: {both_numbers[split[0]]!r} may be one number or "
            "two. Put quotation marks round a value with separators, or move the next column"
        )


def read_covariance(path: File, spelling: Spelling | None = None) -> pd.DataFrame:
    """The covariance of daily log returns, with assets' names along the top.

    One column names the rows. Without it, they are in the order of the columns.
    """
    table = without_filler(read_table(path, _ASSET_NAMES, spelling))
    named = [column for column, name in enumerate(table.names) if name]
    keys, last_row = set(map(name_key, table.names)) - {""}, table.body.spelled(-1, slice(None))
    words = [column for column in named if _is_prose(table, column)]
    candidates = [*range(named[0]), *words, *named[: len(named) != len(table)]]
    # Of several columns with words, the one that names an asset.
    labels = max(candidates, key=lambda at: name_key(last_row[at]) in keys, default=None)
    columns = [column for column in named if column != labels and column not in words]
    if not columns:
        raise InputError(f"{table.place()}: expected a column of numbers for each asset")
    names = [table.names[column] for column in columns]
    rows = names if labels is None else table.texts(labels, required=True)
    values = table.numbers(columns, required=True)
    frame = pd.DataFrame(values, rows, names, copy=False)
    remember(frame, table)
    return frame


def without_filler(table: Table, label: int = 0) -> Table:
    """Drop a first or last row that has neither a name in `label` nor a digit, such as units."""

    def is_filler(index: int) -> bool:
        cells = table.body.spelled(index, slice(None))
        return not re.search(r"\w", cells[label]) and not re.search(r"\d", "".join(cells))

    start, stop = int(is_filler(0)), len(table) - is_filler(-1)
    return table.take(slice(start, stop)) if start < stop else table


def _refuse_repeats(table: Table, labels: Sequence[Hashable]) -> None:
    first: dict[Hashable, int] = {}
    for index, label in enumerate(labels):
        if (earlier := first.setdefault(label, index)) != index:
            raise InputError(
                f"{table.place(index)}: {label} is a duplicate of row {table.body.rows[earlier]}"
            )


def _date_column(table: Table) -> int:
    if (named := table.find(*DATE_NAMES)) is not None:
        return named
    middle = table.body.spelled(len(table) // 2, slice(None))
    # A bare number may be a spreadsheet's date or a price, so only the first column's is a date.
    written = (at for at, cell in enumerate(middle) if is_date(cell) and not _is_bare(cell))
    return next(written, 0)


def _is_bare(cell: str) -> bool:
    return bool(re.fullmatch(r"\d+([.,]\d+)?", cell))


def _is_prose(table: Table, column: int) -> bool:
    """Whether a column holds words, such as comments, and nothing like a number."""
    texts = table.body.texts[:, column]
    return np.isnan(table.body.numbers[:, column]).all().item() and not any(
        re.fullmatch(r"\W*\d[\d\W]*([eE][-+]?\d+)?", text) for text in texts
    )


def _without_remarks(table: Table, dates: int, columns: list[int]) -> Table:
    """Drop units under the header, and totals and notes under the data."""

    def is_remark(index: int, *, below: bool) -> bool:
        cells = table.body.spelled(index, slice(None))
        if is_date(cells[dates]) or re.match(r"\d", cells[dates]):
            return False
        numbers = any(re.match(r"\W*\d", cells[column]) for column in columns)
        return not numbers or (below and any(_TOTAL.fullmatch(name_key(cell)) for cell in cells))

    start, stop = 0, len(table)
    while start < stop and is_remark(start, below=False):
        start += 1
    while start < stop and is_remark(stop - 1, below=True):
        stop -= 1
    return table.take(slice(start, stop)) if start < stop else table
