"""A table with a header, whose columns are read as text, numbers or dates on request."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property

import numpy as np

from veilmul_common.arrays import Array, Floats
from veilmul_common.errors import InputError
from veilmul_common.tables.dates import parse_dates
from veilmul_common.tables.grid import DecimalMark, Grid, Spelling
from veilmul_common.tables.names import listed, name_key, quoted
from veilmul_common.tables.numbers import parse_numbers, why_bad


@dataclass(frozen=True)
class Table:
    """A table with a header, read from a user's file.

    Every refusal is an `InputError` that names the file, the row and the cause.
    """

    names: list[str]
    """One for each column. Those before the first named one, such as an index, have ""."""
    header_row: int
    body: Grid
    spelling: Spelling

    def __len__(self) -> int:
        return len(self.body.rows)

    def take(self, rows: slice | Array) -> "Table":
        return replace(self, body=self.body.take(rows))

    def place(self, index: int | None = None, column: int | None = None) -> str:
        """The start of a message about a row of the body, or else about the header."""
        row = self.header_row if index is None else self.body.rows[index]
        name = "" if column is None else self.names[column]
        return (
            self.body.source
            + (f", row {row}" if row else "")
            + (f", column {quoted(name)}" if name else "")
        )

    def find(self, *names: str) -> int | None:
        """The column with the first of `names` that the table has, whatever its case or spacing."""
        for name in names:
            found = self._columns_by_key.get(name_key(name), [])
            if len(found) > 1:
                raise InputError(f"{self.place()}: two columns are named {quoted(name)}")
            if found:
                return found[0]
        return None

    @cached_property
    def _columns_by_key(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for column, name in enumerate(self.names):
            columns.setdefault(name_key(name), []).append(column)
        return columns

    def column(self, *names: str) -> int:
        """As `find`, for a column that must be there."""
        found = self.find(*names)
        if found is None:
            present = listed(filter(None, self.names))
            raise InputError(
                f"{self.place()}: no column is named {quoted(names[0])}; found {present}"
            )
        return found

    def texts(self, column: int, *, required: bool = False) -> list[str]:
        cells = self.body.spelled(slice(None), column)
        if required and "" in cells:
            raise InputError(f"{self.place(cells.index(''), column)}: the cell is empty")
        return cells

    def dates(self, column: int) -> list[date]:
        return parse_dates(self.texts(column), self.spelling.dates, self.place)

    def numbers(
        self, columns: Sequence[int], *, required: bool = False, lenient: Collection[int] = ()
    ) -> Floats:
        """Rows × columns, with NaN for an empty cell or N/A unless values are `required`.

        Any other text is refused, except in `lenient` columns, where it counts as missing.
        """

        def place(at: int) -> str:
            return self.place(at // len(columns), columns[at % len(columns)])

        usual: DecimalMark | None = "point" if self.body.comma_separated else None
        texts, stored = self.body.texts[:, columns], self.body.numbers[:, columns]
        values, bad, mark = parse_numbers(texts, self.spelling.decimal, usual, place)
        np.copyto(values, stored, where=np.isfinite(stored))
        bad = (bad | np.isinf(stored)) & ~np.isin(columns, list(lenient))
        if bad.any():
            row, column = divmod(int(bad.argmax()), len(columns))
            cell = self.body.spelled(row, slice(None))[columns[column]]
            raise InputError(f"{place(int(bad.argmax()))}: {quoted(cell)} {why_bad(cell, mark)}")
        if required and (missing := np.isnan(values)).any():
            raise InputError(f"{place(int(missing.argmax()))}: the number is missing")
        self._refuse_short_row(max(columns, default=-1) + 1)
        return values

    def _refuse_short_row(self, needed: int) -> None:
        """One short row among whole ones was cut off, or has its values in the wrong columns.

        A run of them is a program's way of leaving out empty cells at the end.
        """
        short = np.pad(self.body.lengths < needed, 1)
        for index in np.flatnonzero(short[1:-1] & ~short[:-2] & ~short[2:])[:1]:
            raise InputError(
                f"{self.place(index)}: the row has {self.body.lengths[index]} cells, where "
                f"{needed} belong. Complete it, with empty cells if need be"
            )
