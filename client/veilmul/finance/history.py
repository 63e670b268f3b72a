"""From prices to the returns that a book's risk is estimated on."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from veilmul.finance import frames, gaps
from veilmul.finance.arguments import require_whole
from veilmul.finance.frames import Indices
from veilmul.finance.origin import place
from veilmul_common.arrays import Floats
from veilmul_common.tables.names import quoted

USUAL_WINDOW = 500
LEAST_WINDOW = 20
MAX_WINDOW = 20_000
_LEAST_UNASKED = 250  # a shorter window must be asked for
_DAILY = pd.Timedelta(days=4)


@dataclass(frozen=True)
class History:
    """The past returns that a book's risk is estimated on.

    A period runs from one date with prices for all held assets to the next: mostly one row.

    Filling a gap instead would move one leg of a hedge without the other.
    """

    market: Floats
    """Every asset × every row's log return, with gaps filled forward. Positions play no part."""
    held: Indices
    """Each position's asset in `market`."""
    bounds: Indices
    """Period p covers the rows from `bounds[p]` up to `bounds[p + 1]`."""
    weights: Floats
    """What scales each period's return to one day."""
    returns: Floats
    """Periods × positions, scaled to one day."""
    dates: pd.DatetimeIndex
    """Of `bounds`."""
    notes: tuple[str, ...]


def history(
    prices: pd.DataFrame, positions: pd.Series, window: int | None, *, then: int = 0
) -> History:
    """The last `window` + `then` returns. By default the window is 500, or at least 250."""
    if window is not None:
        require_whole("window", window, LEAST_WINDOW, MAX_WINDOW)
    prices = frames.dated(prices, "prices")
    prices = prices.iloc[:, frames.by_name(prices.columns)]
    held = frames.locate_positions(positions, prices.columns, place(prices, "prices"), "prices")
    book = prices.iloc[:, held]
    frames.refuse_non_positive(book, "prices")
    first = max(0, len(prices) - 1 - (window or USUAL_WINDOW) - then)
    found = gaps.overlap(book, "prices", first)
    available, needed = len(prices) - 1 - found.start - then, window or _LEAST_UNASKED
    if available < needed or len(found.rows) < LEAST_WINDOW // 2:
        advice = f". Ask for a window of {available}" if LEAST_WINDOW <= available < needed else ""
        raise gaps.too_short(book, "prices", found, f"{needed + then:,} are needed{advice}")

    recent = prices.iloc[first:]
    market = np.log(recent.where(recent > 0)).ffill().diff().fillna(0).to_numpy()[1:]
    # Rows on which no held asset has a price are other markets' days.
    trading_days = book.notna().any(axis=1).cumsum().to_numpy()
    weights = 1 / np.sqrt(np.diff(trading_days[found.rows]))
    returns = np.diff(np.log(book.to_numpy()[found.rows]), axis=0) * weights[:, None]
    return History(
        np.ascontiguousarray(market.T),
        held,
        found.rows - first,
        weights,
        returns,
        prices.index[found.rows],
        _notes(book, found, available if available < (window or USUAL_WINDOW) else None),
    )


def _notes(book: pd.DataFrame, found: gaps.Overlap, short_window: int | None) -> tuple[str, ...]:
    notes, used = [], book.iloc[found.start :]
    if short_window:
        what = quoted(book.columns[found.latest]) if found.start else "The table"
        notes.append(f"{what} starts on {used.index[0].date()}: the window is {short_window} days.")
    if partial := int(used.notna().any(axis=1).sum()) - len(found.rows):
        notes.append(f"{partial:,} date(s) lack a price for some position and were skipped.")
    if (spacing := used.index.to_series().diff().median()) > _DAILY:
        notes.append(
            f"Dates are about {spacing.days} days apart: each step counts as one day here."
        )
    return tuple(notes)
