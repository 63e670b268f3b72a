"""Numbers as people write them. One decimal mark holds for all cells that are read together."""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from veilmul_common.arrays import Array, Floats
from veilmul_common.errors import InputError
from veilmul_common.tables.grid import DecimalMark
from veilmul_common.tables.names import quoted

MISSING = frozenset(
    {"", "n/a", "na", "n.a.", "nan", "null", "none", "nd", "#n/a", "#n/a n/a", "-", "–", "—", "."}
)

_SLAB_CELLS = 1 << 18
_MARKS: dict[DecimalMark, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}
_CURRENCY = re.compile("[$€£¥₹]")
_PLAIN_SIGNS = str.maketrans("−–’", "--'")


class Parsed(NamedTuple):
    """Cells read as numbers, and the decimal mark that they were read with."""

    values: Floats
    """NaN where a cell is missing or bad."""
    bad: NDArray[np.bool_]
    mark: DecimalMark


def parse_numbers(
    cells: Array, given: DecimalMark | None, usual: DecimalMark | None, place: Callable[[int], str]
) -> Parsed:
    """Read rows × columns of text. `usual` settles 1.234 and 1,234 where no cell does.

    `place` names a cell, counted along the rows, for a message.
    """
    flat = cells.reshape(-1)
    readings = {mark: np.full(flat.size, np.nan) for mark in _MARKS}
    missing = flat == ""
    currencies: dict[int, str] = {}
    for start in range(0, flat.size, _SLAB_CELLS):
        at = start + np.flatnonzero(~missing[start : start + _SLAB_CELLS])
        odd = _read_plain(flat[at].tolist(), at, readings)
        texts = [unicodedata.normalize("NFKC", text).strip() for text in flat[odd].tolist()]
        missing[odd] = [text.casefold() in MISSING for text in texts]
        _read_plain([*map(_undecorated, texts)], odd, readings)
        for index, text in zip(odd, texts, strict=True):
            sign = _CURRENCY.search(text)
            if sign and currencies.setdefault(index % cells.shape[1], sign[0]) != sign[0]:
                for values in readings.values():
                    values[index] = np.nan  # amounts in two currencies cannot be added
    mark = given or _choose_mark(readings, usual, lambda at: f"{place(at)}: {quoted(flat[at])}")
    values = readings[mark]
    bad = ~np.isfinite(values) & ~missing
    values[bad] = np.nan
    return Parsed(values.reshape(cells.shape), bad.reshape(cells.shape), mark)


def why_bad(text: str, mark: DecimalMark) -> str:
    if _CURRENCY.search(text):
        return "is not a number in the same currency as the cells above it"
    if re.fullmatch(r"[-+\d., ]+", text):
        return f"is not a number with a decimal {mark}, as the others are"
    return "is not a number"


def _read_plain(texts: list[str], at: Array, readings: dict[DecimalMark, Floats]) -> Array:
    """Fill `readings` at `at`, and return the places that neither decimal mark can read."""
    column = pa.array(texts, pa.large_string())
    unread = np.ones(len(texts), bool)
    for mark, (decimal, group) in _MARKS.items():
        fits = pc.match_substring_regex(column, _pattern(decimal, group))
        digits = column.filter(fits)
        for old, new in ((group, ""), (" ", ""), ("'", ""), (decimal, ".")):
            digits = pc.replace_substring(digits, old, new)
        fitting = fits.to_numpy(zero_copy_only=False)
        readings[mark][at[fitting]] = digits.cast(pa.float64()).to_numpy()
        unread &= ~fitting
    return at[unread]


def _pattern(decimal: str, group: str) -> str:
    thousands = rf"[1-9]\d{{0,2}}([{group} ']\d{{3}})+"
    lakhs = rf"[1-9]\d?([{group}]\d\d)+[{group}]\d{{3}}" if group == "," else thousands
    return rf"^-?((\d+|{thousands}|{lakhs})([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?$"


def _undecorated(text: str) -> str:
    """Without a currency sign, and with (5), 5- and 5% in plain form."""
    text = _CURRENCY.sub("", text, count=1).translate(_PLAIN_SIGNS).strip().removeprefix("+")
    if negative := re.fullmatch(r"\((.*)\)|(.*)-|-(.*)", text):
        text = "-" + "".join(negative.groups("")).strip()
    return text[:-1].rstrip() + "e-2" if text.endswith("%") else text


def _choose_mark(
    readings: dict[DecimalMark, Floats], usual: DecimalMark | None, show: Callable[[int], str]
) -> DecimalMark:
    point, comma = readings["point"], readings["comma"]
    not_point, not_comma = np.isnan(point), np.isnan(comma)
    for_point, for_comma = np.sum(not_comma & ~not_point), np.sum(not_point & ~not_comma)
    if for_point or for_comma:
        return "point" if for_point >= for_comma else "comma"
    unclear = np.flatnonzero((point != comma) & ~not_point)
    if usual or not unclear.size:
        return usual or "point"
    at = int(unclear[0])
    raise InputError(
        f"{show(at)} is {point[at]:g} with a decimal point and {comma[at]:g} with a decimal comma. "
        "Say which with --decimal point or --decimal comma"
    )
