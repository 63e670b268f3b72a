"""Stepping many scenarios of a piecewise-linear market together."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from veilmul.finance import frames
from veilmul.finance.arguments import require_room, require_whole, seeded
from veilmul.finance.offload import Offload, Where
from veilmul.finance.origin import place
from veilmul.finance.regimes import MarketModel
from veilmul_common.arrays import Floats
from veilmul_common.errors import InputError
from veilmul_common.tables.names import listed

_MOST_STEPS = 1_000_000
_MOST_SCENARIOS = 100_000
_ESCAPED = 1e12


@dataclass(frozen=True)
class Trajectories:
    """The paths of a simulated market.

    Indexed by scenario and step. A scenario that grows beyond ±1e12 is NaN from then on.
    """

    states: pd.DataFrame
    regimes: pd.Series
    comparison: pd.DataFrame | None
    """By step, over all scenarios. `step_error`: the largest difference from NumPy's step from
    the same state. `drift`: from NumPy's own trajectory. `other_regime`: how many differ in it."""


def simulate_market(
    model: MarketModel,
    *,
    client: Where,
    steps: int = 200,
    starts: pd.DataFrame | int = 16,
    seed: int | None = None,
    compare: bool = False,
) -> Trajectories:
    """`starts` has a row a scenario and a column a market, or is a number of random scenarios."""
    require_whole("steps", steps, 1, _MOST_STEPS)
    first = _starts(model, starts, seed, steps + 1)
    gains = np.ones(len(first))
    states = np.stack([first, *_walk(model, first, gains, steps, Offload.of(client))], axis=1)
    names = starts.index if isinstance(starts, pd.DataFrame) else range(len(first))
    index = pd.MultiIndex.from_product([names, range(steps + 1)], names=["scenario", "step"])
    flat = states.reshape(len(index), -1)
    codes = np.where(np.isnan(flat[:, 0]), -1, model.regime_of(flat))
    return Trajectories(
        pd.DataFrame(flat, index, model.markets, copy=False),
        pd.Series(pd.Categorical.from_codes(codes, model.regimes), index, name="regime"),
        _compare(model, states) if compare else None,
    )


def bifurcation(
    model: MarketModel,
    gains: ArrayLike,
    *,
    client: Where,
    settle: int = 150,
    steps: int = 50,
    seed: int | None = None,
) -> pd.DataFrame:
    """The index, by gain and step, once x′ = gain·matrix·x + offset has run for `settle` steps.

    Each gain is one scenario, from a random start. The server sees neither.
    """
    require_whole("settle", settle, 0, _MOST_STEPS)
    require_whole("steps", steps, 1, _MOST_STEPS)
    swept = frames.floats(pd.Series(np.ravel(gains)), "gains")
    require_whole("the number of gains", len(swept), 1, _MOST_SCENARIOS)
    require_room("gains × steps", len(swept) * steps)
    first = _starts(model, len(swept), seed, len(model.regimes))
    walk = _walk(model, first, swept, settle + steps, Offload.of(client))
    indices = [states.mean(axis=1) for step, states in enumerate(walk) if step >= settle]
    kept = pd.RangeIndex(settle + 1, settle + steps + 1, name="step")
    return pd.DataFrame(np.transpose(indices), pd.Index(swept, name="gain"), kept)


def _starts(model: MarketModel, starts: pd.DataFrame | int, seed: int | None, kept: int) -> Floats:
    scenarios = len(starts) if isinstance(starts, pd.DataFrame) else starts
    require_whole("scenarios", scenarios, 1, _MOST_SCENARIOS)
    require_room("scenarios × steps × markets", scenarios * kept * len(model.markets))
    if not isinstance(starts, pd.DataFrame):
        return seeded(seed).uniform(-1, 1, (scenarios, len(model.markets)))
    source = place(starts, "starts")
    columns = frames.locate(model.markets, starts.columns, source)
    if (columns < 0).any():
        raise InputError(f"{source}: there is no column for {listed(model.markets[columns < 0])}")
    return frames.floats(starts.iloc[:, columns], "starts")


def _walk(
    model: MarketModel, states: Floats, gains: Floats, steps: int, offload: Offload
) -> Iterator[Floats]:
    """The server applies every regime's matrix to every scenario, and the client picks one.

    In high precision, because near a threshold a small error changes the regime. A scenario that
    has escaped goes on as zeros, so the calls are the same whatever happens.
    """
    stacked = model.matrices.reshape(-1, len(model.markets))
    with offload.matrix(stacked, [len(states)] * steps, high=True) as multiply:
        for _ in range(steps):
            states = _advance(model, states, gains, multiply(np.nan_to_num(states)))
            yield states


def _advance(model: MarketModel, states: Floats, gains: Floats, products: Floats) -> Floats:
    regimes = model.regime_of(states)
    chosen = products.reshape(len(states), len(model.regimes), -1)[np.arange(len(states)), regimes]
    following = gains[:, None] * chosen + model.offsets[regimes]
    following[np.isnan(states[:, 0]) | (np.abs(following) > _ESCAPED).any(axis=1)] = np.nan
    return following


def _compare(model: MarketModel, states: Floats) -> pd.DataFrame:
    stacked, gains = model.matrices.reshape(-1, len(model.markets)).T, np.ones(len(states))
    own, rows = states[:, 0], []
    for step in range(1, states.shape[1]):
        before, after = states[:, step - 1], states[:, step]
        stepped, own = (_advance(model, x, gains, x @ stacked) for x in (before, own))
        errors = [np.nan_to_num(np.abs(after - other)).max() for other in (stepped, own)]
        rows.append((*errors, np.sum(model.regime_of(after) != model.regime_of(own))))
    steps = pd.RangeIndex(1, states.shape[1], name="step")
    return pd.DataFrame(rows, steps, ["step_error", "drift", "other_regime"])
