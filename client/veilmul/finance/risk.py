"""Monte Carlo value at risk and expected shortfall."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from veilmul.finance import frames
from veilmul.finance.arguments import require_between, require_whole
from veilmul.finance.model import RiskModel, fit, ordered_book
from veilmul.finance.offload import Offload, Where
from veilmul.finance.scenarios import LONGEST_HORIZON, PATHS, Scenarios
from veilmul_common.arrays import Floats
from veilmul_common.errors import InputError

_LEAST_IN_TAIL = 10


@dataclass(frozen=True)
class Risk:
    """A book's value at risk and expected shortfall.

    Amounts are losses in the positions' currency. An error is one standard error.
    """

    var: float
    es: float
    var_error: float
    es_error: float
    contributions: pd.DataFrame
    """By asset: `value`, and its component `var` and `es`, which add up to the totals."""
    losses: pd.Series
    """On each path."""
    shrinkage: float
    dates: pd.DatetimeIndex | None
    """Those whose prices were used."""
    notes: tuple[str, ...]


class Tail(NamedTuple):
    """The value at risk and expected shortfall of some losses, with standard errors."""

    var: float
    es: float
    var_error: float
    es_error: float


def value_at_risk(
    prices: pd.DataFrame | None,
    positions: pd.Series,
    *,
    client: Where,
    confidence: float = 0.99,
    horizon: int = 1,
    window: int | None = None,
    paths: int = PATHS,
    seed: int | None = None,
    covariance: pd.DataFrame | None = None,
    student_t: float | None = None,
) -> Risk:
    """Simulate log returns with zero mean, and revalue every position on every path.

    Args:
        prices: a row a date and a column an asset. Not used if `covariance` is given.
        positions: each asset's value today, negative if short. They never leave the client.
        horizon: in days. Returns grow with its square root.
        window: days of returns. By default 500, or all that there are if that is 250 or more.
        covariance: of daily log returns, in place of the sample's.
        student_t: degrees of freedom, for Student-t shocks in place of normal ones.
    """
    scenarios = Scenarios(paths, seed, student_t)
    require_tail(confidence, paths)
    require_whole("horizon", horizon, 1, LONGEST_HORIZON)
    book = ordered_book(positions)
    model, past = fit(prices, covariance, book, window)
    losses = -scenarios.profits(model, book.to_numpy(), horizon, Offload.of(client))
    found = tail(losses, confidence)
    shares = _shares(model, book.to_numpy())
    parts = {"value": book.to_numpy(), "var": shares * found.var, "es": shares * found.es}
    notes = past.notes if past else ()
    if lots := len(positions) - len(book):
        notes += (f"{lots:,} position(s) were added to an earlier one in the same asset.",)
    return Risk(
        *found,
        contributions=pd.DataFrame(parts, book.index).loc[frames.netted(positions).index],
        losses=pd.Series(losses, name="loss", copy=False),
        shrinkage=model.shrinkage,
        dates=past.dates if past else None,
        notes=notes,
    )


def require_tail(confidence: float, paths: int) -> None:
    require_between("confidence", confidence, 0.5, 1)
    if (needed := math.ceil(round(_LEAST_IN_TAIL / (1 - confidence), 3))) > paths:
        raise InputError(
            f"a confidence of {confidence} needs {needed:,} paths or more, got {paths:,}"
        )


def tail(losses: Floats, confidence: float) -> Tail:
    # The share of paths below the true quantile is binomial. The losses two of its deviations to
    # either side give the quantile's error without an estimate of the density.
    deviation = math.sqrt(confidence * (1 - confidence) / len(losses))
    below, var, above = np.quantile(losses, confidence + deviation * np.array([-2, 0, 2]))
    excess = (losses - var).clip(0) / (1 - confidence)
    es_error = excess.std(ddof=1) / math.sqrt(len(losses))
    return Tail(*map(float, (var + 0.0, var + excess.mean(), (above - below) / 4, es_error)))


def _shares(model: RiskModel, values: Floats) -> Floats:
    """Each position's covariance with the book, over the book's variance.

    Averaging each position's loss over the tail would be noise for a hedged book, whose legs move
    far more than their sum.
    """
    parts = values * model.times_covariance(values)
    return parts / parts.sum() + 0.0 if parts.sum() > 0 else np.zeros(len(values))
