"""A file's cells, before anything is known of what they mean."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from veilmul_common.arrays import Array, Floats
from veilmul_common.errors import InputError
from veilmul_common.sizes import size_text

DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal["point", "comma"]

TEXT = np.dtypes.StringDType()
HEADER_WITHIN = 100  # rows
MAX_CELLS = 110_000_000  # room for the covariance of 10,000 assets
MAX_BYTES = 3 << 30  # unpacked

_BLOCK_CELLS = 1 << 18


@dataclass(frozen=True)
class Spelling:
    """Answers to what a file leaves open. Most files need none."""

    dates: DateOrder | None = None
    decimal: DecimalMark | None = None
    sheets: Sequence[str] = ()
    encoding: str = "utf-8-sig"


@dataclass(frozen=True)
class Grid:
    """Rows that are not empty. What the file stores as a number is in `numbers`, not `texts`."""

    source: str
    rows: NDArray[np.int64]
    """Each row's number, as an editor or a spreadsheet shows it."""
    texts: Array
    numbers: Floats
    lengths: NDArray[np.int64]
    """How many cells each row had in the file, empty ones too."""
    comma_separated: bool = False

    def take(self, rows: slice | Array) -> "Grid":
        parts = self.rows[rows], self.texts[rows], self.numbers[rows], self.lengths[rows]
        return Grid(self.source, *parts, self.comma_separated)

    def spelled(self, rows: int | slice, columns: int | slice) -> list[str]:
        """One row or one column as text, without spaces round its cells."""
        cells = zip(self.texts[rows, columns].tolist(), self.numbers[rows, columns], strict=True)
        return [text.strip() if np.isnan(number) else _digits(number) for text, number in cells]

    def filled(self, rows: slice = slice(None), columns: slice = slice(None)) -> NDArray[np.bool_]:
        written = np.strings.strip(self.texts[rows, columns]) != ""
        return written | ~np.isnan(self.numbers[rows, columns])


def _digits(number: float) -> str:
    """A whole number may be an id, so it keeps every digit."""
    return f"{number:.0f}" if number.is_integer() and abs(number) < 2**64 else f"{number:.15g}"


def gather(source: str, records: Iterable[tuple[int, Sequence[str]]]) -> Grid:
    """Numbered rows of any length as one grid. Python's strings are let go a block at a time."""
    rows: list[int] = []
    lengths: list[int] = []
    blocks: list[Array] = []
    pending: list[Sequence[str]] = []
    width = 0

    def pack() -> None:
        block = np.array([[*cells, *[""] * (width - len(cells))] for cells in pending], TEXT)
        blocks.append(block.reshape(len(pending), width))
        pending.clear()

    for number, cells in records:
        if any(map(str.strip, cells)):
            rows.append(number)
            lengths.append(len(cells))
            width = max(width, len(cells))
            require_cells(source, len(rows) * width)
            pending.append(cells)
            if len(pending) * width >= _BLOCK_CELLS:
                pack()
    pack()
    texts, stop = np.zeros((len(rows), width), TEXT), len(rows)
    while blocks:
        block = blocks.pop()
        texts[stop - len(block) : stop, : block.shape[1]] = block
        stop -= len(block)
    no_numbers = np.broadcast_to(np.nan, texts.shape)
    return Grid(source, np.array(rows, np.int64), texts, no_numbers, np.array(lengths, np.int64))


def require_cells(source: str, cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"{source}: a table may have at most {MAX_CELLS:,} cells")


def require_bytes(source: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{source}: {size_text(size)} is over the limit of {size_text(MAX_BYTES)}")
