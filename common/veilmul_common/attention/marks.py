"""Marks on text and images, and the privacy weights that they give.

A weight is α/√d, the term added to a position's attention score: 0 if it is unmarked, and −∞ under
a mark of strength 1.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from veilmul_common.errors import InputError

Weights = NDArray[np.float32]


@dataclass(frozen=True)
class Span:
    """A mark on the characters `text[start:stop]`."""

    start: int
    stop: int
    strength: float = 1.0

    def __post_init__(self) -> None:
        _require_mark(self, 0 <= self.start < self.stop)


@dataclass(frozen=True)
class Region:
    """A mark on a rectangle of a picture.

    In pixels of the upright picture, without the column `right` and the row `bottom`.
    """

    left: int
    top: int
    right: int
    bottom: int
    strength: float = 1.0

    def __post_init__(self) -> None:
        _require_mark(self, 0 <= self.left < self.right and 0 <= self.top < self.bottom)


def mark_weight(strength: float, positions: int) -> float:
    """The token level scales each position's attention by 1 − strength. The span level divides it
    by positions^strength, so that a long span does not win back by its length what it lost."""
    if strength == 1:
        return -math.inf
    return math.log1p(-strength) - strength * math.log(max(positions, 1))


def token_weights(offsets: Sequence[Sequence[int]], spans: Iterable[Span]) -> Weights:
    """`offsets` holds each token's start and stop, from any tokenizer."""
    starts, stops = np.array(offsets, np.int64).reshape(-1, 2).T
    covers = (((starts < span.stop) & (stops > span.start), span.strength) for span in spans)
    return _weights(len(starts), covers)


def patch_weights(width: int, height: int, grid: int, regions: Iterable[Region]) -> Weights:
    """For a picture cut into grid × grid patches, row by row. A touched patch is marked whole."""
    edges = np.arange(grid + 1)

    def touched(start: int, stop: int, size: int) -> NDArray[np.bool_]:
        return (edges[:-1] * size < min(stop, size) * grid) & (edges[1:] * size > start * grid)

    covers = []
    for region in regions:
        if region.left >= width or region.top >= height:
            raise InputError(f"{region} is outside the picture of {width} × {height}")
        rows = touched(region.top, region.bottom, height)
        columns = touched(region.left, region.right, width)
        covers.append((np.outer(rows, columns).ravel(), region.strength))
    return _weights(grid * grid, covers)


def _weights(count: int, covers: Iterable[tuple[NDArray[np.bool_], float]]) -> Weights:
    weights = np.zeros(count, np.float32)
    for covered, strength in covers:
        weights[covered] = np.minimum(weights[covered], mark_weight(strength, int(covered.sum())))
    return weights


def _require_mark(mark: Span | Region, has_extent: bool) -> None:
    if not has_extent:
        raise InputError(f"{mark} is empty or starts below 0")
    if not 0 <= mark.strength <= 1:
        raise InputError(f"a mark's strength must be from 0 to 1, got {mark.strength}")
