"""Regressing many series on a few factors."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.linalg

from veilmul.finance.arguments import require_whole
from veilmul.finance.history import LEAST_WINDOW
from veilmul.finance.offload import Offload, Where
from veilmul.finance.origin import place
from veilmul.finance.series import changes, chosen_series, left_out
from veilmul_common.arrays import Floats
from veilmul_common.errors import InputError
from veilmul_common.tables.names import quoted

_SPARE_DAYS = 10  # beyond the number of coefficients
_COLLINEAR = 1e-8
_DELICATE = 1e-3  # where a difference this small would magnify the product's rounding error


@dataclass(frozen=True)
class Exposures:
    """Each series' fit to the factors: least squares with an intercept, on its own dates."""

    betas: pd.DataFrame
    """Series × factors."""
    errors: pd.DataFrame
    """The standard errors of `betas`."""
    fit: pd.DataFrame
    """By series: `alpha`, `alpha_error`, `r_squared` and `days`."""
    notes: tuple[str, ...]


def factor_exposures(
    data: pd.DataFrame,
    factors: pd.DataFrame,
    *,
    client: Where,
    returns: bool = False,
    window: int | None = None,
    series: Iterable[object] | None = None,
) -> Exposures:
    """Regress each series' log returns on the factors'.

    Args:
        data, factors: prices, with a row a date. The factors make the server's matrix.
        returns: both tables hold returns already.
        window: use only so many of the latest days.
        series: the columns of `data` to use. By default, all that have enough history.
    """
    data = chosen_series(data, "data", series, are_prices=not returns)
    factors = chosen_series(factors, "factors", None, are_prices=not returns)
    notes = left_out(factors, factors.isna().all().to_numpy(), "no values", asked_for=False)
    factors = factors.dropna(axis=1, how="all")
    days = data.index.intersection(factors.dropna().index)
    y, x = (changes(table.loc[days], are_prices=not returns) for table in (data, factors))
    if window is not None:
        require_whole("window", window, LEAST_WINDOW, 2**31)
        y, x = y.tail(window), x.tail(window)
    needed = x.shape[1] + 1 + _SPARE_DAYS
    if len(x) < max(needed, window or 0):
        gaps = factors.isna().sum()
        why = f". Every factor must have a value, and {quoted(gaps.idxmax())} lacks {gaps.max():,}"
        raise InputError(
            f"{place(data, 'data')}: too little history: {len(x):,} days are shared with "
            f"{place(factors, 'factors')}, and {max(needed, window or 0):,} are needed"
            + (why if gaps.any() else "")
        )
    basis, triangle = _orthonormal(x)
    present = y.notna().to_numpy().T
    means = y.mean().fillna(0).to_numpy()
    rows = np.where(present, y.to_numpy().T - means[:, None], 0)
    projections = Offload.of(client).product(rows, basis.T)

    found = np.full((len(rows), 2 * len(triangle) + 1), np.nan)
    patterns: dict[bytes, list[int]] = {}
    for index in np.flatnonzero(present.sum(axis=1) >= needed):
        patterns.setdefault(present[index].tobytes(), []).append(int(index))
    for alike in patterns.values():
        has = present[alike[0]]
        found[alike] = _solve(basis[has], triangle, rows[alike][:, has], projections[alike])
    unusable = np.isnan(found[:, 0])
    notes += left_out(y, unusable, "too little history", asked_for=series is not None)
    coefficients, errors = np.split(found[:, :-1], 2, axis=1)
    fit = {
        "alpha": coefficients[:, 0] + means,
        "alpha_error": errors[:, 0],
        "r_squared": found[:, -1],
        "days": present.sum(axis=1),
    }
    names = y.columns.rename("series")
    return Exposures(
        pd.DataFrame(coefficients[:, 1:], names, x.columns)[~unusable],
        pd.DataFrame(errors[:, 1:], names, x.columns)[~unusable],
        pd.DataFrame(fit, names)[~unusable],
        tuple(notes),
    )


def _orthonormal(x: pd.DataFrame) -> tuple[Floats, Floats]:
    """Q and R of a constant and the factors. With Q, the product's error is not magnified."""
    design = np.column_stack([np.ones(len(x)), x])
    basis, triangle = np.linalg.qr(design)
    dependent = np.abs(np.diag(triangle)) <= _COLLINEAR * np.linalg.norm(design, axis=0)
    if dependent.any():
        raise InputError(
            f"{place(x, 'factors')}: the factor {quoted(x.columns[dependent.argmax() - 1])} is "
            "constant, or a combination of those before it"
        )
    return basis, triangle


def _solve(basis: Floats, triangle: Floats, rows: Floats, projections: Floats) -> Floats:
    """Coefficients, errors and R² of centred series with the same days; NaN if undetermined."""
    gram = basis.T @ basis
    least = np.linalg.eigvalsh(gram)[0]
    if least < _COLLINEAR:
        return np.array(np.nan)
    total = np.sum(rows**2, axis=1)
    weights = np.linalg.solve(gram, projections.T).T
    residual = total - np.sum(weights * projections, axis=1)
    # A series that the factors all but explain, or that has few of the days, is redone here.
    redone = residual * least < _DELICATE * total
    weights[redone] = np.linalg.solve(gram, (rows[redone] @ basis).T).T
    residual[redone] = np.sum((rows[redone] - weights[redone] @ basis.T) ** 2, axis=1)
    inverse = scipy.linalg.solve_triangular(triangle, np.eye(len(triangle)))
    spreads = np.diag(inverse @ np.linalg.solve(gram, inverse.T))
    errors = np.sqrt(np.outer(residual / (len(basis) - len(triangle)), spreads))
    unexplained = np.divide(residual, total, out=np.full(len(total), np.nan), where=total > 0)
    return np.column_stack([weights @ inverse.T, errors, 1 - unexplained])
