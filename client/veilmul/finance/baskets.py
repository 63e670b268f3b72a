"""European options on a basket of assets."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from veilmul.finance.arguments import require_between, require_whole
from veilmul.finance.model import fit, ordered_book
from veilmul.finance.offload import Offload, Where
from veilmul.finance.scenarios import LONGEST_HORIZON, PATHS, Scenarios
from veilmul_common.arrays import Floats

_MOST_STRIKES = 1000
_USUAL_STRIKES = np.linspace(-2, 2, 9)  # deviations of the basket at expiry, from today's value


def basket_options(
    prices: pd.DataFrame | None,
    positions: pd.Series,
    *,
    client: Where,
    days: int,
    strikes: ArrayLike | None = None,
    rate: float = 0.0,
    dividend_yield: float = 0.0,
    days_a_year: int = 252,
    window: int | None = None,
    paths: int = PATHS,
    seed: int | None = None,
    covariance: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """By strike: the `call` and `put` prices under lognormal assets, and their Monte Carlo `error`.

    `attrs["notes"]` says what was done about short history or gaps.

    Args:
        positions: the basket: each asset's value in it today. Negative values make a spread.
        days: trading days to expiry.
        strikes: in the positions' currency. By default nine, round today's value.
        rate, dividend_yield: yearly and continuously compounded, as fractions.
    """
    scenarios = Scenarios(paths, seed)
    require_whole("days", days, 1, LONGEST_HORIZON)
    require_whole("days a year", days_a_year, 1, 366)
    require_between("rate", rate, -1, 1)
    require_between("dividend yield", dividend_yield, -1, 1)
    chosen = None if strikes is None else np.ravel(strikes).tolist()
    if chosen is not None:
        require_whole("the number of strikes", len(chosen), 1, _MOST_STRIKES)
        for strike in chosen:
            require_between("a strike", strike, -1e100, 1e100)
    book = ordered_book(positions)
    model, past = fit(prices, covariance, book, window)
    values, years = book.to_numpy(), days / days_a_year
    if chosen is None:
        deviation = np.sqrt(days * max(values @ model.times_covariance(values), 0))
        chosen = np.unique(values.sum() + deviation * _USUAL_STRIKES).tolist()

    forwards = values * np.exp((rate - dividend_yield) * years)
    medians = forwards * np.exp(-model.variances * days / 2)
    baskets = medians.sum() + scenarios.profits(model, medians, days, Offload.of(client))
    table = pd.DataFrame(
        [_at_expiry(baskets, forwards.sum(), strike) for strike in chosen],
        pd.Index(chosen, dtype=float, name="strike"),
        ["call", "put", "error"],
    ) * np.exp(-rate * years)
    table.attrs["notes"] = list(past.notes if past else ())
    return table


def _at_expiry(baskets: Floats, forward: float, strike: float) -> tuple[float, float, float]:
    """The basket's known mean is a control variate, which also makes put-call parity exact."""
    payoffs, centred = (strike - baskets).clip(0), baskets - baskets.mean()
    slope = payoffs @ centred / (centred @ centred) if centred.any() else 0.0
    adjusted = payoffs - slope * (baskets - forward)
    put = max(adjusted.mean(), strike - forward, 0.0)
    return put + forward - strike, put, adjusted.std(ddof=2) / np.sqrt(len(baskets))
