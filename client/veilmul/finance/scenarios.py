"""Drawing scenarios a batch at a time, and revaluing a book in them."""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from veilmul.finance.arguments import MAX_KEPT, require_between, require_whole, seeded
from veilmul.finance.model import RiskModel
from veilmul.finance.offload import Multiply, Offload, batches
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
        self._streams = seeded(seed).spawn(3)

    def simulate(
        self,
        consume: Callable[[Iterator[Batch]], Floats],
        model: RiskModel,
        values: Floats,
        days: int,
        offload: Offload,
        *,
        more_shocks: int = 0,
        own: bool = False,
    ) -> Floats:
        """What `consume` makes of all the batches.

        A hedge may be too close for the server's precision. The whole run is then redone here, but
        only after the last request, since pauses between batches would show that it is hedged.
        """
        calls, first = batches(self.paths, model.matrix), list[tuple[Floats, Floats]]()
        own = own or model.own is not None
        # Always standard precision: choosing by the book would tell the server that it is hedged.
        with offload.matrix(model.matrix, calls, high=False, keep=model.held) as multiply:

            def offloaded(shocks: Floats) -> Floats:
                moves = multiply(model.inputs(shocks))
                if not first:
                    first.append((shocks[:_TRIAL_PATHS].copy(), moves[:_TRIAL_PATHS].copy()))
                return moves

            found = consume(self._batches(offloaded, model, calls, more_shocks, own))
        if not _too_coarse(model, *first[0], values, days):
            return found
        del found
        return consume(
            self._batches(lambda x: x @ model.loadings.T, model, calls, more_shocks, own)
        )

    def profits(self, model: RiskModel, values: Floats, days: int, offload: Offload) -> Floats:
        """Σ value·(exp(return) − 1) on each path."""
        exposures = values @ model.loadings

        def revalue_all(every: Iterator[Batch]) -> Floats:
            profits = np.empty(self.paths)
            for batch in every:
                linear = np.einsum("ij,j->i", batch.shocks, exposures)
                scales = batch.scales * np.sqrt(days)
                profits[batch.paths] = revalue(
                    batch.moves, linear, model.own, batch.own_shocks, scales, values
                )
            return profits

        return require_finite(self.simulate(revalue_all, model, values, days, offload))

    def _batches(
        self, moves_of: Multiply, model: RiskModel, calls: list[int], more_shocks: int, own: bool
    ) -> Iterator[Batch]:
        """The same scenarios each time."""
        common, of_own, of_scales = copy.deepcopy(self._streams)
        positions, used = model.loadings.shape
        shocks = np.empty((calls[0], used + more_shocks))
        own_shocks = np.empty((calls[0], positions if own else 0))
        start = 0
        for rows in calls:
            drawn = common.standard_normal(out=shocks[:rows])
            yield Batch(
                slice(start, start + rows),
                drawn,
                moves_of(drawn[:, :used]),
                of_own.standard_normal(out=own_shocks[:rows]),
                self._draw_scales(of_scales, rows),
            )
            start += rows

    def _draw_scales(self, stream: np.random.Generator, rows: int) -> Floats:
        if self._freedom is None:
            return np.ones(rows)
        return np.sqrt((self._freedom - 2) / stream.chisquare(self._freedom, rows))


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


def _too_coarse(model: RiskModel, trial: Floats, moves: Floats, values: Floats, days: int) -> bool:
    """Whether a hedge is so close that even the higher terms' rounding error would show."""
    scales = np.full(len(trial), np.sqrt(days))
    exact = trial @ model.loadings.T
    wanted, found = (
        revalue(each, exact @ values, None, trial, scales, values) for each in (exact, moves)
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
