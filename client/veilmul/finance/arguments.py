"""Checking the numbers that a workflow is given."""

import math
from numbers import Integral, Real

import numpy as np

from veilmul_common.errors import InputError

MAX_KEPT = 50_000_000  # simulated values held at one time


def require_whole(name: str, value: object, least: int, most: int) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise InputError(f"{name} must be a whole number from {least:,} to {most:,}, got {value!r}")


def require_between(name: str, value: object, low: float, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not low < float(value) < high:
        limits = f"above {low:g} and below {high:g}" if high < math.inf else f"above {low:g}"
        raise InputError(f"{name} must be a number {limits}, got {value!r}")


def require_room(what: str, values: int) -> None:
    if values > MAX_KEPT:
        raise InputError(f"{what} may be at most {MAX_KEPT:,}, got {values:,}")


def seeded(seed: int | None) -> np.random.Generator:
    """For scenarios only. No seed reaches a mask or a key."""
    if seed is not None:
        require_whole("seed", seed, 0, 2**64 - 1)
    return np.random.default_rng(seed)
