"""Drawing scenarios a batch at a time, and revaluing a book in them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from veilmul.finance.arguments import MAX_KEPT, require_between, require_whole, seeded
from veilmul.finance.model import RiskModel
from veilmul.finance.offload import Offload, batches
from veilmul_common.arrays import Floats
from veilmul_common.errors import InputError

PATHS = 20_000
LONGEST_HORIZON = 10_000

_LEAST_PATHS = 100
_TRIAL_PATHS = 32
_TOLERANCE = 2e-3  # of the book's deviation; a sixth of the Monte Carlo error of the default run
_SLAB_VALUES = 1 << 16  # revalued while they are in the cache


class Batch(NamedTuple):
    """Some scenarios, with a row for each path. The arrays are reused for the next batch."""

    paths: slice
    shocks: Floats
    moves: Floats
    """`shocks @ loadings.T`, from the server."""
    own_shocks: Floats
    """One for each position, or none."""
    scales: Floats
    """Of each path's returns: 1 for normal shocks."""


class Scenarios:
    """The random shocks of a simulation.

    A seed fixes them, wherever the product runs. Student-t shocks keep the covariance.
    """

    def __init__(self, paths: int, seed: int | None, student_t: float | None = None) -> None:
        require_whole("paths", paths, _LEAST_PATHS, MAX_KEPT)
        if student_t is not None:
            require_between("Student-t degrees of freedom", student_t, 2)
        self.paths = paths
        self._freedom = student_t
        # A stream for each use, so that the size of a batch does not change the scenarios.
        self._common, self._own, self._scales = seeded(seed).spawn(3)

    def batches(
        self,
        model: RiskModel,
        values: Floats,
        days: int,
        offload: Offload,
        *,
        more_shocks: int = 0,
        own: bool = False,
    ) -> Iterator[Batch]:
        calls = batches(self.paths, model.matrix)
        positions, used = model.loadings.shape
        shocks = np.empty((calls[0], used + more_shocks))
        own_shocks = np.empty((calls[0], positions if own or model.own is not None else 0))
        # Always standard precision: choosing by the book would tell the server that it is hedged.
        with offload.matrix(model.matrix, calls, high=False, keep=model.held) as multiply:
            start, too_coarse = 0, False
            for rows in calls:
                drawn = self._common.standard_normal(out=shocks[:rows])
                moves = multiply(model.inputs(drawn[:, :used]))
                if not start:
                    too_coarse = _too_coarse(model, drawn[:, :used], moves, values, days)
                yield Batch(
                    slice(start, start + rows),
                    drawn,
                    drawn[:, :used] @ model.loadings.T if too_coarse else moves,
                    self._own.standard_normal(out=own_shocks[:rows]),
                    self._draw_scales(rows),
                )
                start += rows

    def profits(self, model: RiskModel, values: Floats, days: int, offload: Offload) -> Floats:
        """Σ value·(exp(return) − 1) on each path."""
        profits, exposures = np.empty(self.paths), values @ model.loadings
        for batch in self.batches(model, values, days, offload):
            linear = np.einsum("ij,j->i", batch.shocks, exposures)
            scales = batch.scales * np.sqrt(days)
            profits[batch.paths] = revalue(
                batch.moves, linear, model.own, batch.own_shocks, scales, values
            )
        return require_finite(profits)

    def _draw_scales(self, rows: int) -> Floats:
        if self._freedom is None:
            return np.ones(rows)
        return np.sqrt((self._freedom - 2) / self._scales.chisquare(self._freedom, rows))


def revalue(
    moves: Floats,
    linear: Floats,
    own: Floats | None,
    own_shocks: Floats,
    scales: Floats,
    values: Floats,
) -> Floats:
    """Full revaluation. `linear` is `moves @ values`, computed without the server.

    The product's rounding error is relative to the gross book, and would swamp a close hedge. So
    the first-order term, which costs one dot product a path, is taken from `linear`. The error
    is left in the higher terms only, where it is smaller by the size of a return.
    """
    profits = np.empty(len(moves))
    step = max(1, _SLAB_VALUES // len(values))
    with np.errstate(over="ignore", invalid="ignore"):
        for rows in (slice(start, start + step) for start in range(0, len(moves), step)):
            common = moves[rows] * scales[rows, None]
            returns = (
                common if own is None else common + own * own_shocks[rows] * scales[rows, None]
            )
            higher = np.expm1(returns)
            higher -= common
            profits[rows] = np.einsum("ij,j->i", higher, values)
        return profits + linear * scales


def _too_coarse(model: RiskModel, shocks: Floats, moves: Floats, values: Floats, days: int) -> bool:
    """Whether a hedge is so close that even the higher terms' rounding error would show.

    The product is then redone on the client, while the server gets the same calls as ever.
    """
    trial, scales = shocks[:_TRIAL_PATHS], np.full(min(len(shocks), _TRIAL_PATHS), np.sqrt(days))
    exact = trial @ model.loadings.T
    wanted, found = (
        revalue(each, exact @ values, None, trial, scales, values)
        for each in (exact, moves[:_TRIAL_PATHS])
    )
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.linalg.norm(found - wanted) > _TOLERANCE * np.linalg.norm(wanted))


def require_finite(profits: Floats) -> Floats:
    """Called after the last product, so that the server cannot see a run stop early."""
    if not (np.abs(profits) < 1e150).all():
        raise InputError(
            "simulated prices overflow. Is the covariance that of daily log returns as fractions, "
            "and the horizon in days?"
        )
    return profits
