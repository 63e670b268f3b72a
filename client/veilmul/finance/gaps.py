"""The dates on which several series all have a value."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from veilmul.finance.frames import Indices
from veilmul.finance.origin import place
from veilmul_common.arrays import Array
from veilmul_common.errors import InputError
from veilmul_common.tables.names import quoted

LONGEST_GAP = 10  # rows. More is no holiday: the series had ended, and may have begun again.


class Overlap(NamedTuple):
    """The stretch of rows that several series have in common."""

    start: int
    """The first row from which every series runs without a long gap."""
    latest: int
    """The column that starts last."""
    rows: Indices
    """Those from `start` on that are complete."""


def overlap(frame: pd.DataFrame, argument: str, since: int = 0) -> Overlap:
    """Of the rows from `since`. A series that has ended, or has no values, is refused."""
    present = frame.notna().to_numpy()
    for column in np.flatnonzero(has_ended(present)):
        name, known = quoted(frame.columns[column]), frame.index[present[:, column]]
        if not known.size:
            raise InputError(f"{place(frame, argument)}: the column {name} has no values")
        raise InputError(
            f"{place(frame, argument, known[-1])}: {name} ends on {known[-1].date()}, "
            f"but the dates go on to {frame.index[-1].date()}"
        )
    starts = [_start(column) for column in present.T]
    latest = int(np.argmax(starts))
    start = max(starts[latest], since)
    rows = start + np.flatnonzero(present[start:].all(axis=1))
    if 2 * len(rows) < present[start:].any(axis=1).sum():
        gaps = (~present[start:]).sum(axis=0)
        raise InputError(
            f"{place(frame, argument)}: too little history: only {len(rows):,} of the last "
            f"{len(present) - start:,} dates have a value for every series. "
            f"{quoted(frame.columns[gaps.argmax()])} lacks the most, {gaps.max():,}"
        )
    return Overlap(start, latest, rows)


def has_ended(present: Array) -> Array:
    return present[-LONGEST_GAP - 1 :].sum(axis=0) == 0


def too_short(frame: pd.DataFrame, argument: str, found: Overlap, need: str) -> InputError:
    day = frame.index[found.start]
    what = quoted(frame.columns[found.latest]) if found.start else "the table"
    return InputError(
        f"{place(frame, argument, day)}: too little history: {what} starts on {day.date()}, "
        f"{len(frame) - 1 - found.start:,} days before the end, and {need}"
    )


def _start(present: Array) -> int:
    known = np.flatnonzero(present)
    breaks = np.flatnonzero(np.diff(known) > LONGEST_GAP + 1)
    return int(known[breaks[-1] + 1 if breaks.size else 0])
