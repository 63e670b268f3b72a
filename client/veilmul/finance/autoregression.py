"""Vector-autoregression forecasts over many series."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.linalg
from scipy.special import ndtri

from veilmul.finance import gaps
from veilmul.finance.arguments import require_between, require_room, require_whole
from veilmul.finance.history import LEAST_WINDOW
from veilmul.finance.offload import Offload, Where
from veilmul.finance.origin import place
from veilmul.finance.series import changes, chosen_series, left_out
from veilmul_common.arrays import Floats
from veilmul_common.errors import InputError
from veilmul_common.tables.names import quoted

_MOST_LAGS = 100
_MOST_STEPS = 1000
_MOST_TERMS = 10_000  # series × (lags + 1)
_SPARE_DAYS = 10
_DELICATE = 1e-3  # an eigenvalue this small would magnify the product's rounding error
_COLLINEAR = 1e-10
_LARGEST_WEIGHT = 1 / _COLLINEAR  # only series that are then refused get so far
_EXPLODED = 1e100


@dataclass(frozen=True)
class Forecast:
    """A vector autoregression's forecast.

    Steps ahead × series: log returns, or the values themselves if they were not prices.
    """

    mean: pd.DataFrame
    lower: pd.DataFrame
    upper: pd.DataFrame
    coefficients: pd.DataFrame
    """A row for each lag and series, a column for each series that they predict."""
    intercepts: pd.Series
    observed: pd.DataFrame
    """What the model was fitted to."""
    notes: tuple[str, ...]


def forecast(
    data: pd.DataFrame,
    *,
    client: Where,
    lags: int = 1,
    steps: int = 10,
    confidence: float = 0.95,
    returns: bool = False,
    window: int | None = None,
    series: Iterable[object] | None = None,
) -> Forecast:
    """Fit a vector autoregression with an intercept by least squares, and run it forward.

    Args:
        data: prices, with a row a date. Dates on which some series has none are skipped.
        confidence: of the intervals, which take the coefficients as known.
        returns: `data` holds returns, or other values to be modelled as they are.
        window: use only so many of the latest days.
        series: the columns to use. By default, all that vary and have not ended.
    """
    require_whole("lags", lags, 1, _MOST_LAGS)
    require_whole("steps", steps, 1, _MOST_STEPS)
    require_between("confidence", confidence, 0, 1)
    if window is not None:
        require_whole("window", window, LEAST_WINDOW, 2**31)
    y, notes = _sample(data, series, lags, window, are_prices=not returns)
    sizes = y.std().to_numpy()
    scaled = y.to_numpy() / sizes  # the server's inputs must be alike in size
    run = _fit_and_run(scaled, lags, steps, Offload.of(client))
    # Nearly collinear series magnify the server's rounding. It has had all its requests by now.
    if _first_dependent(run.moments, _DELICATE) is not None:
        run = _fit_and_run(scaled, lags, steps, Offload(None))
        _require_independent(run.moments, y)
    _, weights, intercepts, means, variances, exploded = run
    if exploded:
        raise InputError(f"{place(y, 'data')}: the fitted model explodes; ask for fewer steps")

    margins = ndtri((1 + confidence) / 2) * np.sqrt(variances.cumsum(axis=0))
    ahead = pd.RangeIndex(1, steps + 1, name="step")
    terms = pd.MultiIndex.from_product([range(1, lags + 1), y.columns], names=["lag", "series"])
    mean, lower, upper = (
        pd.DataFrame((means + side * margins) * sizes, ahead, y.columns) for side in (0, -1, 1)
    )
    coefficients = pd.DataFrame(weights * sizes / np.tile(sizes, lags)[:, None], terms, y.columns)
    constants = pd.Series(intercepts * sizes, y.columns, name="intercept")
    return Forecast(mean, lower, upper, coefficients, constants, y, tuple(notes))


def _sample(
    data: pd.DataFrame,
    series: Iterable[object] | None,
    lags: int,
    window: int | None,
    *,
    are_prices: bool,
) -> tuple[pd.DataFrame, list[str]]:
    data, asked_for = chosen_series(data, "data", series, are_prices=are_prices), series is not None
    ended = gaps.has_ended(data.notna().to_numpy())
    notes = left_out(data, ended, "no recent values", asked_for=asked_for)
    data = data.loc[:, ~ended]
    require_whole("series × (lags + 1)", data.shape[1] * (lags + 1), 1, _MOST_TERMS)
    since = max(0, len(data) - window - are_prices) if window else 0
    found = gaps.overlap(data, "data", since)
    y = changes(data.iloc[found.rows], are_prices=are_prices)
    needed = lags * (y.shape[1] + 1) + 1 + _SPARE_DAYS
    if len(data) - found.start - are_prices < (window or 0):
        raise gaps.too_short(data, "data", found, f"the window is {window:,}")
    if len(y) < needed:
        need = f"{y.shape[1]:,} series with {lags} lag(s) need {needed:,} complete days"
        raise gaps.too_short(data, "data", found, need)
    require_room("days × series × (lags + 1)", y.size * (lags + 1))
    if found.start > since:
        name, day = quoted(data.columns[found.latest]), data.index[found.start].date()
        notes.append(f"{name} starts on {day}, so the fit does too.")
    if skipped := len(data) - found.start - len(found.rows):
        notes.append(f"{skipped:,} date(s) lack a value for some series and were skipped.")
    constant = (y.max() == y.min()).to_numpy()
    notes += left_out(y, constant, "no variation", asked_for=asked_for)
    return y.loc[:, ~constant], notes


class _Run(NamedTuple):
    """A fit to scaled series, and its forecast. `weights` are lagged series × series."""

    moments: Floats
    weights: Floats
    intercepts: Floats
    means: Floats
    variances: Floats
    exploded: bool


def _fit_and_run(y: Floats, lags: int, steps: int, offload: Offload) -> _Run:
    """It does the same work and makes the same calls for any data, even if no model fits it."""
    days, count = len(y) - lags, y.shape[1]
    terms = np.vstack([y[lags - lag : len(y) - lag].T for lag in (*range(1, lags + 1), 0)])
    centres = terms.mean(axis=1)
    terms -= centres[:, None]
    moments = offload.product(terms, terms) / days
    moments = (moments + moments.T) / 2
    weights, shocks = _solve(moments, count, days)
    intercepts = centres[-count:] - centres[:-count] @ weights

    # Row 0 runs the forecast. The others follow one shock each, and their squares add up to its
    # variance.
    state = np.zeros((1 + count, lags * count))
    state[0], state[1:, :count] = y[: -lags - 1 : -1].ravel(), shocks.T
    means, variances = np.empty((2, steps, count))
    with offload.matrix(weights.T, [len(state)] * steps, high=True) as multiply:
        for step in range(steps):
            variances[step] = np.sum(state[1:, :count] ** 2, axis=0)
            following = multiply(state)
            following[0] += intercepts
            means[step] = following[0]
            state = np.hstack([following, state[:, :-count]]).clip(-_EXPLODED, _EXPLODED)
    exploded = bool(np.abs(state).max() >= _EXPLODED)
    return _Run(moments, weights, intercepts, means, variances, exploded)


def _solve(moments: Floats, count: int, days: int) -> tuple[Floats, Floats]:
    """The weights, and a root of the residuals' covariance. Both are finite whatever the moments.

    Cholesky's method would be quicker, but it stops early at a dependent series, which would show.
    """
    past, cross = moments[:-count, :-count], moments[:-count, -count:]
    factors, pivots, _ = scipy.linalg.lapack.dgetrf(past)
    weights, _ = scipy.linalg.lapack.dgetrs(factors, pivots, cross)
    weights = np.nan_to_num(weights).clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
    residual = (moments[-count:, -count:] - cross.T @ weights) * days / (days - len(past) - 1)
    values, vectors = np.linalg.eigh(residual)
    return weights, vectors * np.sqrt(values.clip(0))


def _require_independent(moments: Floats, named: pd.DataFrame) -> None:
    count = named.shape[1]
    if (dependent := _first_dependent(moments[:-count, :-count], _COLLINEAR)) is not None:
        raise InputError(
            f"{place(named, 'data')}: {quoted(named.columns[dependent % count])} follows exactly "
            "from the other series or its own past, so no one model fits. Leave it out"
        )


def _first_dependent(moments: Floats, least: float) -> int | None:
    """The first term with which an eigenvalue falls below `least`, if any does."""
    _, failed_at = scipy.linalg.lapack.dpotrf(moments - least * np.eye(len(moments)))
    return failed_at - 1 if failed_at else None
