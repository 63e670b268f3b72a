"""What the time-series workflows share: choosing series, and turning prices into returns."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from veilmul.finance import frames
from veilmul.finance.origin import place
from veilmul_common.arrays import Array
from veilmul_common.errors import InputError
from veilmul_common.tables.names import listed


def chosen_series(
    data: pd.DataFrame, argument: str, names: Iterable[object] | None, *, are_prices: bool
) -> pd.DataFrame:
    """The named columns, or else all of them."""
    data = frames.dated(data, argument)
    source, wanted = place(data, argument), pd.Index(data.columns if names is None else list(names))
    found = frames.locate(wanted, data.columns, source)
    if (found < 0).any() or not found.size:
        lacking, present = listed(wanted[found < 0]), listed(data.columns)
        raise InputError(f"{source}: there is no series {lacking}; found {present}")
    data = data.iloc[:, pd.unique(found)]
    if are_prices:
        frames.refuse_non_positive(data, argument)
    return data


def changes(data: pd.DataFrame, *, are_prices: bool) -> pd.DataFrame:
    return np.log(data).diff().iloc[1:] if are_prices else data


def left_out(data: pd.DataFrame, unusable: Array, why: str, *, asked_for: bool) -> list[str]:
    """A note that names the unusable series. It is an error if they were asked for, or are all."""
    if not unusable.any():
        return []
    names = data.columns[unusable]
    if asked_for or unusable.all():
        raise InputError(f"{place(data, 'data')}: {why}: {listed(names)}")
    return [f"Left out, with {why}: {', '.join(map(str, names))}."]
