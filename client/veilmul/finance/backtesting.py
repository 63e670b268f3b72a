"""Each past day's one-day value at risk, from the days before it, against what happened."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import chdtrc, xlogy

from veilmul.finance.arguments import require_between, require_room, require_whole
from veilmul.finance.covariance import own_deviations, shrinkage
from veilmul.finance.history import MAX_WINDOW, History, history
from veilmul.finance.model import RiskModel, from_history, ordered_book
from veilmul.finance.offload import Offload, Where
from veilmul.finance.risk import require_tail
from veilmul.finance.scenarios import PATHS, Batch, Scenarios, require_finite, revalue
from veilmul_common.arrays import Floats
from veilmul_common.errors import InputError

_LEAST_DAYS = 20


@dataclass(frozen=True)
class Backtest:
    """A comparison of past days' value at risk with the losses that followed."""

    days: pd.DataFrame
    """By date: the forecast `var`, the actual `loss`, and whether it was an `exception`."""
    exceptions: int
    expected: float
    kupiec: float
    p_value: float
    """The chance of a count so far from `expected`, if the model is right."""
    notes: tuple[str, ...]


def backtest(
    prices: pd.DataFrame,
    positions: pd.Series,
    *,
    client: Where,
    confidence: float = 0.99,
    days: int = 250,
    window: int | None = None,
    paths: int = PATHS,
    seed: int | None = None,
    student_t: float | None = None,
) -> Backtest:
    """Test the last `days` days, with the same positions on each. See `value_at_risk`."""
    scenarios = Scenarios(paths, seed, student_t)
    require_tail(confidence, paths)
    require_whole("days", days, _LEAST_DAYS, MAX_WINDOW)
    require_room("days × paths", days * paths)
    book = ordered_book(positions)
    past, values = history(prices, book, window, then=days), book.to_numpy()
    first_rows = past.market.shape[1] - days
    if not past.bounds[1] <= first_rows < past.bounds[-1]:
        raise InputError("too little history: the gaps in the prices leave no day to test")
    model = from_history(past, first_rows, shrink=False)  # each day has its own shrinkage
    profits = _rolling_profits(past, model, values, scenarios, Offload.of(client))
    var = -np.quantile(profits, 1 - confidence, axis=1, overwrite_input=True)
    loss = -np.expm1(past.returns[-len(var) :]) @ values
    dates = past.dates[-len(var) :]
    table = pd.DataFrame({"var": var, "loss": loss, "exception": loss > var}, dates)
    exceptions = int(table["exception"].sum())
    test = kupiec_test(exceptions, len(table), confidence)
    return Backtest(table, exceptions, len(table) * (1 - confidence), *test, past.notes)


def kupiec_test(exceptions: int, days: int, confidence: float) -> tuple[float, float]:
    """The likelihood ratio for the share of exceptions, and its p-value under χ²(1)."""
    require_whole("days", days, 1, 2**53)
    require_whole("exceptions", exceptions, 0, days)
    require_between("confidence", confidence, 0, 1)

    def log_likelihood(rate: float) -> float:
        return xlogy(exceptions, rate) + xlogy(days - exceptions, 1 - rate)

    ratio = max(0.0, 2 * float(log_likelihood(exceptions / days) - log_likelihood(1 - confidence)))
    return ratio, float(chdtrc(1, ratio))


def _rolling_profits(
    past: History, model: RiskModel, values: Floats, scenarios: Scenarios, offload: Offload
) -> Floats:
    """Test days × paths.

    A day of history keeps its shock while the window moves. So only the first window needs a
    product: each later one adds a day's term and takes one away.
    """
    window = model.loadings.shape[1]
    days = len(past.returns) - window
    windows = [past.returns[day : day + window] for day in range(days)]
    shrunk = np.array([*map(shrinkage, windows)])
    own = [*map(own_deviations, windows, shrunk)]
    terms = past.returns / np.sqrt(window)
    exposures = terms @ values

    def roll(batches: Iterator[Batch]) -> Floats:
        profits = np.empty((days, scenarios.paths))
        for batch in batches:
            moves, linear = batch.moves, batch.shocks[:, :window] @ exposures[:window]
            for day, kept in enumerate(np.sqrt(1 - shrunk)):
                profits[day, batch.paths] = revalue(
                    moves * kept, linear * kept, own[day], batch.own_shocks, batch.scales, values
                )
                change = batch.shocks[:, [day + window, day]] * [1, -1]
                moves += change @ terms[[day + window, day]]
                linear += change @ exposures[[day + window, day]]
        return profits

    return require_finite(
        scenarios.simulate(
            roll, model, values, 1, offload, more_shocks=days, own=bool(shrunk.any())
        )
    )
