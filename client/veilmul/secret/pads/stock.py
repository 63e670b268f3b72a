"""The rule that a pad is used once, across threads, retries and forks."""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from veilmul_common.arrays import Words
from veilmul_common.errors import VeilmulError


class Pads(NamedTuple):
    """One-time pads: R + e, and W·R for the same rows. Each may have spare columns.

    Of wide words, `inputs` and `outputs` have the tops. `input_lows` has columns only for those.
    """

    inputs: Words
    outputs: Words
    input_lows: Words

    @property
    def rows(self) -> int:
        return len(self.inputs)


NO_PADS = Pads(*np.empty((3, 0, 0), np.uint64))

PadMaker = Callable[[Pads], None]
"""Overwrites a block of memory with fresh pads."""


class PadStock:
    """Pads that are made and not yet used. Each is in one stock only, and leaves it once."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._blocks: deque[Pads] = deque()

    @property
    def rows(self) -> int:
        with self._lock:
            return sum(block.rows for block in self._blocks)

    def make(self, maker: PadMaker, blank: Pads) -> None:
        maker(blank)
        self._add(blank)

    def take(self, rows: int) -> Pads:
        """Remove so many pads for good. The stock must have them."""
        self.refuse_if_forked()
        pieces = []
        with self._lock:
            while rows:
                block = self._blocks.popleft()
                if block.rows > rows:
                    self._blocks.appendleft(Pads(*(part[rows:] for part in block)))
                    block = Pads(*(part[:rows] for part in block))
                pieces.append(block)
                rows -= block.rows
        if len(pieces) == 1:
            return pieces[0]
        return Pads(*map(np.concatenate, zip(*pieces, strict=True)))

    def move_to(self, other: "PadStock") -> None:
        if rows := self.rows:
            other._add(self.take(rows))

    def clear(self) -> None:
        with self._lock:
            self._blocks.clear()

    def refuse_if_forked(self) -> None:
        if os.getpid() != self._process:
            raise VeilmulError("pads cannot cross a fork, or both processes would use them")

    def _add(self, block: Pads) -> None:
        with self._lock:
            self._blocks.append(block)
