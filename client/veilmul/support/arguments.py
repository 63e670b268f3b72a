"""Checks on keyword arguments."""

from typing import get_args

import numpy as np

from veilmul_common.errors import InputError


def require_choice(name: str, value: object, choices: object) -> None:
    if not isinstance(value, str) or value not in get_args(choices):
        options = ", ".join(map(repr, get_args(choices)))
        raise InputError(f"{name}= must be one of {options}, got {value!r}")


def require_flag(name: str, value: object) -> None:
    """Truthiness will not do: hide=None or insecure="false" would turn protection off."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name}= must be True or False, got {value!r}")


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
        raise InputError(f"{name} must be a whole number, 0 or more, got {value!r}")
