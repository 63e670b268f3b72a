"""A book's one-day log returns as a linear function of independent shocks.

The server's matrix covers every asset in the prices or the covariance, so that neither its shape
nor, if it is public, its values say what is held. All that depends on the book is applied on the
client: to the shocks before they are masked, or to the product after it is checked.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.fft

from veilmul.finance import frames
from veilmul.finance.covariance import checked_covariance, own_deviations, shrinkage, square_root
from veilmul.finance.frames import Indices
from veilmul.finance.history import History, history
from veilmul.finance.origin import place
from veilmul_common.arrays import Floats
from veilmul_common.errors import InputError


@dataclass(frozen=True)
class RiskModel:
    """A book's returns as a linear function of independent shocks.

    returns = loadings · shocks + own ∘ (more shocks), with positions in the matrix's order.
    """

    matrix: Floats
    held: Indices | slice
    loadings: Floats
    """Held assets × shocks. It equals `matrix[held]` applied to `inputs(shocks)`."""
    own: Floats | None = None
    """Each asset's uncorrelated part, which shrinkage adds."""
    spread: tuple[Indices, Floats] | None = None
    """For each input of the matrix, its shock and that shock's weight."""
    shrinkage: float = 0.0

    def inputs(self, shocks: Floats) -> Floats:
        if self.spread is None:
            return shocks
        inputs = shocks.take(self.spread[0], axis=1)
        inputs *= self.spread[1]
        return inputs

    @property
    def variances(self) -> Floats:
        common = np.einsum("ij,ij->i", self.loadings, self.loadings)
        return common if self.own is None else common + self.own**2

    def times_covariance(self, values: Floats) -> Floats:
        common = self.loadings @ (values @ self.loadings)
        return common if self.own is None else common + self.own**2 * values


def ordered_book(positions: pd.Series) -> pd.Series:
    """Net positions in the matrix's order, so that a seed means the same in any order of rows."""
    book = frames.netted(positions)
    return book.iloc[frames.by_name(book.index)]


def fit(
    prices: pd.DataFrame | None,
    covariance: pd.DataFrame | None,
    book: pd.Series,
    window: int | None,
) -> tuple[RiskModel, History | None]:
    if covariance is not None:
        return from_covariance(covariance, book), None
    if prices is None:
        raise InputError("give prices or a covariance")
    past = history(prices, book, window)
    return from_history(past, past.market.shape[1]), past


def from_history(past: History, rows: int, *, shrink: bool = True) -> RiskModel:
    """From the first `rows` returns.

    With returns R over T days, Rᵀ·z/√T has exactly the sample covariance RᵀR/T. Nothing needs
    factoring, so neither a singular covariance nor a close hedge loses precision.
    """
    periods = int(np.searchsorted(past.bounds, rows, side="right")) - 1
    returns = past.returns[:periods]
    shrunk = shrinkage(returns) if shrink else 0.0
    scale = np.sqrt((1 - shrunk) / periods)
    # The rows of one period share a shock, which adds their returns up.
    period = np.searchsorted(past.bounds, np.arange(rows), side="right") - 1
    used = (period >= 0) & (period < periods)
    period = period.clip(0, periods - 1)
    return RiskModel(
        past.market[:, :rows],
        past.held,
        returns.T * scale,
        own_deviations(returns, shrunk),
        (period, past.weights[period] * scale * used),
        shrunk,
    )


def from_covariance(covariance: pd.DataFrame, book: pd.Series) -> RiskModel:
    assets, matrix = checked_covariance(covariance)
    source = place(covariance, "covariance")
    found = frames.locate_positions(book, assets, source, "covariance")
    held = slice(None) if len(found) == len(assets) else found
    # Any rotation of a root is a root. This one fills in the triangle's zeros, which would make
    # the SDK search every result for outputs lost in rounding.
    root = scipy.fft.dct(square_root(matrix, source), norm="ortho", overwrite_x=True)
    return RiskModel(root, held, root[held])
