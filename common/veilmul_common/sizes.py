"""Sizes: rounding them up, and reading and writing them as people do."""

import re

from veilmul_common.errors import InputError

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?)b?|b?)", re.I | re.A)


def ceil_div(count: int, size: int) -> int:
    """How many pieces of `size` it takes to hold `count`."""
    return (count + size - 1) // size


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def parse_size(size: int | float | str, name: str) -> int:
    """Bytes, from a number or from text such as "4 GiB" or "500MB"."""
    match = _SIZE.fullmatch(str(size).strip())
    if match is None or float(match[1]) <= 0:
        raise InputError(
            f"{name} must be a number of bytes or a size such as '4 GiB', got {size!r}"
        )
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} {unit}" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} GiB"
