"""Dates as people write them. One order of day, month and year holds for a whole column."""

import re
from collections.abc import Callable, Sequence
from datetime import date, timedelta
from typing import get_args

from veilmul_common.errors import InputError
from veilmul_common.tables.grid import DateOrder
from veilmul_common.tables.names import name_key, quoted

_MONTH_NAMES = (
    "january february march april may june july august september october november december",
    "januar februar märz april mai juni juli august september oktober november dezember",
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
)
_MONTHS = {
    name[:length]: number
    for names in _MONTH_NAMES
    for number, name in enumerate(names.split(), 1)
    for length in (3, 4, len(name))
    if name[:length] != "jui"
}
# A time of day and its zone are dropped, not converted: a close belongs to the day as written.
_BESIDE_THE_POINT = re.compile(
    r"[t ,]+\d{1,2}:\d\d.*|^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b"
)
_LONGEST_DATE = 64
_SPREADSHEET_EPOCH = date(1899, 12, 30)
_LAST_SHORT_YEAR = 68  # as in strptime: 68 is 2068, and 69 is 1969


def parse_dates(
    cells: Sequence[str], order: DateOrder | None, place: Callable[[int], str]
) -> list[date]:
    """`place` names a cell for a message."""
    parts = [_split(cell) for cell in cells]
    orders = [order] if order else get_args(DateOrder)
    readings = {each: [_date(cell, each) for cell in parts] for each in orders}
    whole = {each: [*filter(None, days)] for each, days in readings.items() if None not in days}
    if not whole:
        at = min(readings.values(), key=lambda days: days.count(None)).index(None)
        like = " in the order of the others" if is_date(cells[at]) else ""
        cause = f"{quoted(cells[at])} is not a date{like}" if cells[at] else "the date is missing"
        raise InputError(f"{place(at)}: {cause}")
    if not {"dmy", "mdy"} <= whole.keys():
        # 24/01/25 fits day first and year first, but only one of them runs in order for long.
        whole = {each: days for each, days in whole.items() if _in_order(days)} or whole
    (first_order, first), *others = whole.items()
    for other_order, other in others:
        for at, (one, another) in enumerate(zip(first, other, strict=True)):
            if one != another:
                raise InputError(
                    f"{place(at)}: day and month are unclear: {quoted(cells[at])} may be {one} or "
                    f"{another}. Say which with --dates {first_order} or --dates {other_order}"
                )
    return first


def is_date(cell: str) -> bool:
    parts = _split(cell)
    return any(_date(parts, order) for order in get_args(DateOrder))


def _in_order(days: list[date]) -> bool:
    return sorted(days) in (days, days[::-1])


def _split(cell: str) -> list[str]:
    if len(cell) > _LONGEST_DATE:
        return []
    text = _BESIDE_THE_POINT.sub("", name_key(cell))
    if serial := re.fullmatch(r"([1-7]\d{4})([.,]\d+)?", text):
        text = str(_SPREADSHEET_EPOCH + timedelta(int(serial[1])))
    elif packed := re.fullmatch(r"((?:19|20)\d\d)(\d\d)(\d\d)?", text):
        return [*packed.groups("01")]
    parts = re.findall(r"\d+|[^\W\d_]+", re.sub("[年月日]", " ", text))
    if len(parts) == 2 and re.fullmatch(r"\d{4}-\d\d|(\d\d?/|[^\W\d]+[ .-]+)\d{4}", text):
        year, month = parts if text[:4].isdecimal() else parts[::-1]
        return [year, month, "1"]
    return parts


def _date(parts: list[str], order: DateOrder) -> date | None:
    if len(parts) != 3:
        return None
    if len(parts[0]) == 4 and parts[0].isdecimal():
        order = "ymd"
    elif parts[0] in _MONTHS:
        order = "mdy"
    elif parts[1] in _MONTHS:
        order = "dmy"
    elif order == "ymd" and len(parts[2]) > 2:
        return None
    day, month, year = (parts[order.index(letter)] for letter in "dmy")
    try:
        century = 0 if len(year) == 4 else 2000 if int(year) <= _LAST_SHORT_YEAR else 1900
        found = date(century + int(year), _MONTHS.get(month) or int(month), int(day))
    except (ValueError, OverflowError):
        return None
    return found if len(year) in (2, 4) else None
