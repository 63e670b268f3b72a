"""Large blocks of memory that are lent out, and used again once nothing refers to them.

The kernel clears every fresh page, which can cost more than the arithmetic that then fills it.
"""

import contextlib
import weakref
from collections import deque

import numpy as np

from veilmul_common.arrays import Bytes


class BlockLender:
    """A lender of blocks, which keeps the last few that came back as spares.

    It takes no lock: blocks come back in finalisers, which may run on any thread.
    """

    def __init__(self, most: int) -> None:
        self._blocks: deque[Bytes] = deque(maxlen=most)

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in list(self._blocks))

    def take(self, nbytes: int) -> Bytes | None:
        """A spare of this size. Failing that all are freed, so a new block raises no peak."""
        with contextlib.suppress(IndexError):
            if (block := self._blocks.pop()).nbytes == nbytes:
                return block
        self.clear()
        return None

    def lend(self, block: Bytes, *, wanted_back: bool = True) -> Bytes:
        """A view that keeps `block` alive, as does any view of that."""
        loan = _Loan(block)
        if wanted_back:
            weakref.finalize(loan, _give_back, weakref.ref(self), block).atexit = False
        return np.asarray(loan)

    def clear(self) -> None:
        self._blocks.clear()


class _Loan:
    """The base of every array, tensor and buffer on a lent block, so it dies after the last."""

    def __init__(self, block: Bytes) -> None:
        self._block = block
        self.__array_interface__ = block.__array_interface__


def _give_back(owner: "weakref.ref[BlockLender]", block: Bytes) -> None:
    if lender := owner():
        lender._blocks.append(block)
