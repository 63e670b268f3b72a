"""Shrinking a sample covariance, and taking the root of a given one."""

import numpy as np
import pandas as pd
import scipy.linalg

from veilmul.finance import frames
from veilmul.finance.origin import place
from veilmul_common.arrays import Floats
from veilmul_common.errors import InputError
from veilmul_common.tables.names import listed, quoted

MAX_ASSETS = 20_000
_ROUNDING = 1e-4  # of a correlation, as in a file with few digits
_SLAB = 256


def shrinkage(returns: Floats) -> float:
    """How far to shrink correlations towards zero: not at all unless assets outnumber days.

    The estimated variance of the sample correlations over the sum of their squares, which
    minimises the expected squared error. It works on days × days, never on assets × assets.
    """
    days, assets = returns.shape
    sizes = np.sqrt(np.mean(returns**2, axis=0))
    if assets <= days or np.count_nonzero(sizes) < 2:
        return 0.0
    scaled = returns[:, sizes > 0] / sizes[sizes > 0]
    gram = scaled @ scaled.T
    squares = np.sum(gram**2) / days**2 - scaled.shape[1]
    products = (np.sum(np.diag(gram) ** 2) - np.sum((scaled**2) ** 2)) / days
    return float(np.clip((products - squares) / (days - 1) / squares, 0, 1)) if squares > 0 else 1.0


def own_deviations(returns: Floats, shrunk: float) -> Floats | None:
    """The uncorrelated part that keeps each variance as it was before shrinking."""
    return np.sqrt(shrunk * np.mean(returns**2, axis=0)) if shrunk else None


def checked_covariance(frame: pd.DataFrame) -> tuple[pd.Index, Floats]:
    """The assets in the order of their names, and a copy of the matrix in that order."""
    if not isinstance(frame, pd.DataFrame) or frame.empty:
        raise InputError("covariance must be a DataFrame with assets as its index and columns")
    source = place(frame, "covariance")
    if len(frame) != frame.shape[1] or len(frame) > MAX_ASSETS:
        raise InputError(
            f"{source}: expected a square matrix of at most {MAX_ASSETS:,} assets, "
            f"got {len(frame):,} × {frame.shape[1]:,}"
        )
    columns = frames.by_name(frame.columns)
    assets = frame.columns[columns]
    frames.locate(assets, assets, source)
    rows = frames.locate(assets, frame.index, source)
    if (rows < 0).any():
        raise InputError(f"{source}: there is a column but no row for {listed(assets[rows < 0])}")
    matrix = frames.floats(frame, "covariance")[np.ix_(rows, columns)]

    def refuse(row: int, cause: str) -> InputError:
        return InputError(f"{place(frame, 'covariance', frame.index[rows[row]])}: {cause}")

    variances = np.diag(matrix)
    if variances[lowest := int(variances.argmin())] < 0:
        raise refuse(lowest, f"{quoted(assets[lowest])} has a negative variance")
    sizes = np.sqrt(variances)
    for start in range(0, len(matrix), _SLAB):
        slab = slice(start, start + _SLAB)
        most = np.outer(sizes[slab], sizes)
        faults = {
            "differs on the two sides of the diagonal": np.abs(matrix[slab] - matrix[:, slab].T),
            "implies a correlation beyond ±1": np.abs(matrix[slab]) - most,
        }
        for cause, excess in faults.items():
            for row, column in np.argwhere(excess > _ROUNDING * most)[:1]:
                pair = f"{quoted(assets[start + row])} and {quoted(assets[column])}"
                raise refuse(start + row, f"the covariance of {pair} {cause}")
    return assets, matrix


def square_root(covariance: Floats, source: str) -> Floats:
    """F with F·Fᵀ = covariance, which may be singular."""
    try:
        # The transpose is the same matrix in LAPACK's layout, which saves a copy at each end.
        return scipy.linalg.cholesky(covariance.T, check_finite=False).T
    except np.linalg.LinAlgError:
        sizes = np.sqrt(np.diag(covariance).clip(0))
    units = np.where(sizes > 0, sizes, 1)
    values, vectors = np.linalg.eigh(covariance / np.outer(units, units))
    if values[0] < -_ROUNDING * np.sqrt(len(values)):
        raise InputError(
            f"{source}: this is no covariance matrix: it is not positive semi-definite (the "
            f"correlations have an eigenvalue of {values[0]:.3g})"
        )
    # The symmetric root, which unlike the eigenvectors is the same on every machine.
    return sizes[:, None] * (vectors * np.sqrt(values.clip(0))) @ vectors.T
