"""A discontinuous piecewise-linear market model: one linear map for each regime."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from veilmul.finance import frames
from veilmul.finance.arguments import require_whole
from veilmul.finance.files import File, without_filler
from veilmul.finance.frames import Indices
from veilmul.finance.origin import place, remember
from veilmul_common.arrays import Floats
from veilmul_common.errors import InputError
from veilmul_common.tables import Spelling, name_key, read_table
from veilmul_common.tables.names import listed, quoted

_FIXED = ("regime", "from", "market", "offset")
_MOST_LINKED = 4096


@dataclass(frozen=True)
class MarketModel:
    """A market that follows one linear map in each regime.

    x′ = matrices[r]·x + offsets[r], where x is each market's mispricing.

    The regime r is how many `thresholds` the index, the mean of x, has reached.
    """

    markets: pd.Index
    regimes: pd.Index
    thresholds: Floats
    matrices: Floats
    offsets: Floats

    def __post_init__(self) -> None:
        regimes, markets = len(self.regimes), len(self.markets)
        shapes = {
            "thresholds": (regimes - 1,),
            "matrices": (regimes, markets, markets),
            "offsets": (regimes, markets),
        }
        for name, shape in shapes.items():
            array = getattr(self, name)
            if not isinstance(array, np.ndarray) or array.shape != shape or not markets:
                raise InputError(f"{name} must be an array of shape {shape}")
            if array.dtype.kind not in "fiu" or not (np.abs(array) < 1e100).all():
                raise InputError(f"{name} must hold finite numbers")
        if (np.diff(self.thresholds) <= 0).any():
            raise InputError("thresholds must rise")

    def regime_of(self, states: Floats) -> Indices:
        return np.searchsorted(self.thresholds, states.mean(axis=-1), side="right")

    @staticmethod
    def from_frame(frame: pd.DataFrame) -> "MarketModel":
        """A row for each regime and market: `regime`, `from`, `market`, `offset`, then its weights.

        `from` is the index at which the regime begins, and is empty for the lowest.
        """
        source = place(frame, "model")
        fixed = frames.locate(_FIXED, frame.columns, source)
        if (fixed < 0).any() or frame.empty:
            raise InputError(f"{source}: expected rows under {listed(_FIXED)} and the markets")
        regime, begins, market, offset = (frame.iloc[:, column] for column in fixed)
        markets = pd.Index(market[~market.map(name_key).duplicated()], name="market")
        columns = frames.locate(markets, frame.columns, source)
        if (columns < 0).any():
            raise InputError(f"{source}: there is no column for {listed(markets[columns < 0])}")
        weights = frames.floats(frame.iloc[:, columns], "model")
        bounds = np.nan_to_num(frames.floats(begins, "model", gaps=True), nan=-np.inf)
        groups = sorted(
            frame.groupby(regime.map(name_key)).indices.values(),
            key=lambda rows: bounds[rows].max(),
        )
        ordered, previous = [], None
        for rows in groups:
            name, bound = quoted(regime.iloc[rows[0]]), bounds[rows].max()
            where = place(frame, "model", frame.index[rows[0]])
            if sorted(map(name_key, market.iloc[rows])) != sorted(map(name_key, markets)):
                raise InputError(f"{where}: regime {name} must have one row for each market")
            if not np.isin(bounds[rows], (bound, -np.inf)).all() or bound == previous:
                raise InputError(f"{where}: regime {name} needs one 'from' value of its own")
            if previous is None and bound > -np.inf:
                raise InputError(f"{where}: leave 'from' empty for the lowest regime, {name}")
            ordered.append(rows[frames.locate(markets, market.iloc[rows], source)])
            previous = bound
        order = np.array(ordered)
        return MarketModel(
            markets,
            pd.Index(regime.iloc[order[:, 0]], name="regime"),
            bounds[order].max(axis=1)[1:],
            weights[order],
            frames.floats(offset, "model")[order],
        )


def read_market_model(path: File, spelling: Spelling | None = None) -> MarketModel:
    """A table as `MarketModel.from_frame` takes it."""
    table = without_filler(read_table(path, _FIXED, spelling))
    regime, begins, market, offset = (table.column(name) for name in _FIXED)
    labels = {name: table.texts(table.column(name), required=True) for name in ("regime", "market")}
    markets = {name_key(name): name for name in labels["market"]}
    numeric = [begins, offset, *map(table.column, markets.values())]
    others = [
        at for at, name in enumerate(table.names) if name and at not in (regime, market, *numeric)
    ]
    if others and not np.isnan(table.numbers(others, lenient=others)).all():
        unused = listed(table.names[at] for at in others)
        raise InputError(f"{table.place()}: there is a column but no row for {unused}")
    frame = pd.DataFrame(table.numbers(numeric), columns=[table.names[at] for at in numeric])
    frame = frame.assign(**labels).set_axis(
        [" / ".join(row) for row in zip(*labels.values(), strict=True)]
    )
    remember(frame, table)
    return MarketModel.from_frame(frame)


def read_starts(path: File, model: MarketModel, spelling: Spelling | None = None) -> pd.DataFrame:
    """A row for each scenario, and a column for each of the model's markets."""
    table = without_filler(read_table(path, model.markets, spelling))
    columns = [table.column(str(market)) for market in model.markets]
    return pd.DataFrame(table.numbers(columns, required=True), columns=model.markets)


def linked_markets(markets: int = 8) -> MarketModel:
    """An example: markets in a ring, each pulled a little towards its neighbours.

    Chartists buy while the index is above zero and sell while it is below. Beyond ±1,
    fundamentalists enter and trade the other way. Each group's fixed orders make the jumps.
    """
    require_whole("markets", markets, 1, _MOST_LINKED)
    same = np.eye(markets)
    links = 0.8 * same + 0.1 * (np.roll(same, 1, axis=0) + np.roll(same, -1, axis=0))
    eagerness = np.linspace(0.8, 1.2, markets + 2)[1:-1]
    return MarketModel(
        pd.Index([f"market {number}" for number in range(1, markets + 1)], name="market"),
        pd.Index(["crash", "bear", "bull", "bubble"], name="regime"),
        np.array([-1.0, 0.0, 1.0]),
        np.multiply.outer([0.6, 1.08, 1.08, 0.6], links),
        np.outer([0.75, -0.03, 0.03, -0.75], eagerness),
    )
