"""Checking the pandas objects that a workflow is given, and matching their names."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from veilmul.finance.files import DATE_NAMES
from veilmul.finance.origin import place
from veilmul_common.arrays import Floats
from veilmul_common.errors import InputError
from veilmul_common.tables import name_key
from veilmul_common.tables.dates import parse_dates
from veilmul_common.tables.names import listed, quoted

Indices = NDArray[np.intp]

_LARGEST = 1e100  # squares and sums stay finite


def dated(frame: pd.DataFrame, argument: str) -> pd.DataFrame:
    """Floats by day, oldest first, without days on which nothing has a value."""
    if not isinstance(frame, pd.DataFrame) or frame.empty:
        raise InputError(f"{argument} must be a DataFrame with a row a date and a column a series")
    if named := [column for column in frame.columns if name_key(column) in DATE_NAMES]:
        frame = frame.set_index(named[0])
    days = frame.index
    if not isinstance(days, pd.DatetimeIndex) or days.hasnans:
        cells = [str(day) for day in days]
        days = pd.DatetimeIndex(parse_dates(cells, None, lambda _: f"the index of {argument}"))
    days = days.tz_localize(None).normalize().rename("date")
    if days.has_duplicates:
        raise InputError(f"{argument}: the date {days[days.duplicated()][0].date()} is a duplicate")
    checked = pd.DataFrame(floats(frame, argument, gaps=True), days, frame.columns)
    checked.attrs = frame.attrs
    checked = checked.sort_index().dropna(how="all")
    if checked.empty:
        raise InputError(f"{place(frame, argument)}: there are no numbers beside the dates")
    return checked


def floats(data: pd.DataFrame | pd.Series, argument: str, *, gaps: bool = False) -> Floats:
    try:
        values = data.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"{argument} must hold numbers ({error})") from None
    bad = (values > _LARGEST) | (values < -_LARGEST) | (np.isnan(values) & (not gaps))
    if bad.any():
        at = np.unravel_index(bad.argmax(), bad.shape)
        label = data.index[at[0]]
        cause = "lacks a number" if np.isnan(values[at]) else f"has a value beyond ±{_LARGEST:g}"
        raise InputError(f"{place(data, argument, label)}: {quoted(label)} {cause}")
    return values


def netted(positions: pd.Series) -> pd.Series:
    """One value for each asset: several lots of one asset are added up."""
    if not isinstance(positions, pd.Series) or positions.empty:
        raise InputError("positions must be a Series of values, indexed by asset")
    spelling: dict[str, object] = {}
    names = [spelling.setdefault(name_key(name), name) for name in positions.index]
    lots = pd.Series(floats(positions, "positions"), pd.Index(names, name="asset"), name="value")
    net = lots.groupby(level=0, sort=False, dropna=False).sum()
    net.attrs = positions.attrs
    return net


def by_name(names: Iterable[object]) -> Indices:
    """An order that does not depend on how a file's columns happen to be arranged."""
    return np.argsort([*map(name_key, names)], kind="stable")


def locate(wanted: Iterable[object], names: Iterable[object], source: str) -> Indices:
    """Where each wanted name is among `names`, or -1."""
    keys = [*map(name_key, names)]
    counts, places = Counter(keys), {key: index for index, key in enumerate(keys)}
    found = []
    for name in wanted:
        if counts[name_key(name)] > 1:
            raise InputError(f"{source}: two columns are named {quoted(name)}")
        found.append(places.get(name_key(name), -1))
    return np.array(found, np.intp)


def locate_positions(positions: pd.Series, names: pd.Index, source: str, what: str) -> Indices:
    found = locate(positions.index, names, source)
    if (lacking := positions.index[found < 0]).size:
        raise InputError(
            f"{place(positions, 'positions', lacking[0])}: no {what} for {listed(lacking)} "
            f"in {source}, which has {listed(names)}"
        )
    return found


def refuse_non_positive(prices: pd.DataFrame, argument: str) -> None:
    bad = prices.to_numpy() <= 0
    if bad.any():
        row, column = np.unravel_index(bad.argmax(), bad.shape)
        day = prices.index[row]
        raise InputError(
            f"{place(prices, argument, day)}: the price of {quoted(prices.columns[column])} on "
            f"{day.date()} is {prices.iat[row, column]:g}, but a price must be above zero"
        )
