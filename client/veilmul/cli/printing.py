"""Putting a user's own text on a terminal, where it must neither steer it nor fail to print."""

import sys
from collections.abc import Sequence

from rich.cells import cell_len

from veilmul_common.text import printable

_WIDEST = 100  # a longer cell pushes the rest of its row along, rather than widen every row


def show(text: str) -> None:
    """Print, with escapes for what standard output's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def aligned(columns: Sequence[Sequence[object]], to_the_right: Sequence[bool] = ()) -> str:
    padded = []
    for column, right in zip(columns, to_the_right or [False] * len(columns), strict=True):
        cells = [*map(printable, column)]
        width = min(_WIDEST, max(map(cell_len, cells)))
        spaces = [" " * (width - cell_len(cell)) for cell in cells]
        pairs = zip(spaces, cells, strict=True) if right else zip(cells, spaces, strict=True)
        padded.append([*map("".join, pairs)])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))
