"""The memory that hints and pads may take."""

import threading
import weakref
from typing import Protocol


class Reclaimable(Protocol):
    """A pool of pads, as the budget sees it."""

    row_bytes: int

    def reclaim(self, *, prepared_too: bool) -> None:
        """Drop pads that were made ahead. That is always safe: they are just made again."""


class MemoryBudget:
    """A client's `memory=`. Memory is charged to an object, and comes back when that dies."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.pools: weakref.WeakSet[Reclaimable] = weakref.WeakSet()
        self.lock = threading.RLock()  # a finaliser may run while its own thread holds this
        self._fixed = 0
        self._pads = 0

    @property
    def free(self) -> int:
        return self.limit - self._fixed - self._pads

    @property
    def beside_hints(self) -> int:
        return self.limit - self._fixed

    @property
    def share(self) -> int:
        """The most for one block made on demand: each pool may use one while it makes the next."""
        return self.beside_hints // (2 * max(1, len(self.pools)))

    @property
    def bytes_per_row(self) -> int:
        """What one row of pads for every matrix takes."""
        with self.lock:
            return sum(pool.row_bytes for pool in self.pools)

    def charge(self, owner: object, nbytes: int, *, fixed: bool) -> None:
        amounts = (nbytes, 0) if fixed else (0, nbytes)
        self._add(*amounts)
        weakref.finalize(owner, self._add, -amounts[0], -amounts[1])

    def make_room(self, nbytes: int, *, prepared_too: bool) -> bool:
        with self.lock:
            for pool in list(self.pools):
                if self.free < nbytes:
                    pool.reclaim(prepared_too=prepared_too)
            return self.free >= nbytes

    def drop_pads(self) -> None:
        """Drop all pads that were made ahead, so that the next call pays for its own."""
        with self.lock:
            for pool in list(self.pools):
                pool.reclaim(prepared_too=True)

    def _add(self, fixed: int, pads: int) -> None:
        with self.lock:
            self._fixed += fixed
            self._pads += pads
