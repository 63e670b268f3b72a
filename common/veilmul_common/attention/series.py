"""Preparing windows of a series. A window never draws on a later row."""

import numpy as np
from numpy.typing import NDArray

from veilmul_common.attention.recipe import Scaler, validated

Values = NDArray[np.float64]

_FENCE = 3.0  # interquartile ranges beyond the quartiles: a box plot's outer fence


def fit_scaler(values: Values) -> Scaler:
    """From training rows only. At least one value must be known."""
    known = values[~np.isnan(values)]
    first, third = np.quantile(known, [0.25, 0.75])
    spread = third - first
    # A column that is mostly one value, such as a flag, has no spread to judge outliers by.
    low, high = (first - _FENCE * spread, third + _FENCE * spread) if spread else _range(known)
    clipped = known.clip(low, high)
    fields = {"low": low, "high": high, "mean": clipped.mean(), "deviation": clipped.std() or 1.0}
    return validated(Scaler, fields, "the numbers of a series are too large")


def z_scores(window: Values, scaler: Scaler) -> Values:
    """Outliers are clipped. Inner gaps are interpolated, and the ends filled from their side."""
    scores = (window.clip(scaler.low, scaler.high) - scaler.mean) / scaler.deviation
    known = np.flatnonzero(~np.isnan(window))
    if not known.size:
        return np.zeros(len(window))
    return np.interp(np.arange(len(window)), known, scores[known])


def _range(values: Values) -> tuple[float, float]:
    return values.min(), values.max()
