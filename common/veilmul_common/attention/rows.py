"""A table's rows as examples."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from veilmul_common.attention.marks import Region, Span
from veilmul_common.attention.recipe import Recipe, SeriesInput
from veilmul_common.attention.samples import Example
from veilmul_common.errors import InputError
from veilmul_common.tables import Table
from veilmul_common.tables.names import quoted

MARKS, REGIONS = ("marks", "mark"), ("regions", "region")


def read_examples(table: Table, recipe: Recipe, folder: Path) -> dict[int, Example]:
    """By index in the table; series in order of date. Pictures are named relative to `folder`."""
    if recipe.series:
        return _windows(table, recipe.series)

    def cells(names: Sequence[str], wanted: bool) -> list[str]:
        column = table.find(*names) if wanted else None
        return [""] * len(table) if column is None else table.texts(column)

    texts, images = (
        table.texts(table.column(each.column), required=True) if each else None
        for each in (recipe.text, recipe.image)
    )
    marks, regions = cells(MARKS, bool(texts)), cells(REGIONS, bool(images))
    examples = {}
    for row in range(len(table)):
        try:
            examples[row] = Example(
                text=texts[row] if texts else None,
                marks=parse_marks(marks[row], texts[row]) if texts else (),
                image=folder / images[row] if images else None,
                regions=parse_regions(regions[row]),
                place=table.place(row),
            )
        except InputError as error:
            raise InputError(f"{table.place(row)}: {error}") from None
    return examples


def parse_marks(cell: str, text: str) -> list[Span]:
    """Such as `Jane Doe; 12 High Street=0.5`. A phrase is marked wherever it stands as words."""
    spans: list[Span] = []
    for phrase, strength in _entries(cell):
        pattern = r"\s+".join(map(re.escape, phrase.split()))
        matches = [*re.finditer(rf"(?<![a-z]){pattern}(?![a-z])", text, re.I)] if phrase else []
        if not matches:  # a slip of the pen would otherwise leave the phrase unprotected
            raise InputError(f"the marked phrase {quoted(phrase)} is not in the text")
        spans += (Span(*match.span(), strength) for match in matches)
    return spans


def parse_regions(cell: str) -> list[Region]:
    """Such as `0 0 40 20; 60 60 90 90=0.5`."""
    regions = []
    for box, strength in _entries(cell):
        if not re.fullmatch(r"\d{1,6}(?:[ ,]+\d{1,6}){3}", box):
            raise InputError(f"a region is LEFT TOP RIGHT BOTTOM in pixels, got {quoted(box)}")
        left, top, right, bottom = map(int, re.findall(r"\d+", box))
        regions.append(Region(left, top, right, bottom, strength))
    return regions


def _entries(cell: str) -> Iterator[tuple[str, float]]:
    for entry in filter(None, map(str.strip, cell.split(";"))):
        what, equals, strength = map(str.strip, entry.rpartition("="))
        if equals and re.fullmatch(r"\d*[.,]?\d{1,9}", strength):
            yield what, float(strength.replace(",", "."))
        else:
            yield entry, 1.0


def _windows(table: Table, series: SeriesInput) -> dict[int, Example]:
    """One for each row that has a whole window behind it, itself included."""
    dates = table.dates(table.column(series.date))
    order: Sequence[int] = sorted(range(len(table)), key=dates.__getitem__)
    for earlier, later in itertools.pairwise(order):
        if dates[earlier] == dates[later]:
            raise InputError(f"{table.place(later)}: {dates[later]} is there twice")
    if len(table) < series.window:
        raise InputError(f"{table.place()}: a window needs {series.window} rows, got {len(table)}")
    values = table.numbers([table.column(name) for name in series.columns])[order]
    for name, column in zip(series.columns, values.T, strict=True):
        if np.isnan(column).all():
            raise InputError(f"{table.place()}: the column {quoted(name)} has no numbers")
    return {
        row: Example(window=values[stop - series.window : stop], place=table.place(row))
        for stop, row in enumerate(order, 1)
        if stop >= series.window
    }
