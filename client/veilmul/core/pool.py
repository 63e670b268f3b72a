"""Deciding when pads are made, how many at a time, and in which memory.

Nothing here reads a pad. That each is used once is the job of `secret.pads.stock`.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future

import numpy as np

from veilmul.secret.pads.source import BlockSizes
from veilmul.secret.pads.stock import NO_PADS, PadMaker, Pads, PadStock
from veilmul.support.budget import MemoryBudget
from veilmul.support.lending import BlockLender
from veilmul_common.errors import InputError, UnavailableError
from veilmul_common.jit.lanes import LANES, aligned_empty
from veilmul_common.protocol.shapes import ProductShape
from veilmul_common.ring.polynomials import padded
from veilmul_common.sizes import size_text

_CALLS_AHEAD = 1024  # shared by so many, a block's fixed cost is small beside their round trips
_ROWS_EARNED_BY_A_BLOCK = 256
_SCRAPS_IN_A_BLOCK = 16
_FETCHED_AHEAD_BYTES = 96 << 20  # for all pools together, which keeps a dealer's client thin

Background = Callable[[Callable[[], PadStock]], Future[PadStock]]


def reserved_bytes(shape: ProductShape, sizes: BlockSizes) -> int:
    """Two smallest blocks are set aside, so that a call never has to wait for memory."""
    return 2 * sizes.smallest * 8 * sum(_strides(shape, sizes))


class PadPool:
    """One integer matrix's supply of pads, kept within the client's memory budget.

    With `background`, the next block is fetched while this one is in use.
    """

    def __init__(
        self,
        maker: PadMaker,
        shape: ProductShape,
        sizes: BlockSizes,
        budget: MemoryBudget,
        background: Background | None = None,
    ) -> None:
        self._maker = maker
        self._sizes = sizes
        self._strides = _strides(shape, sizes)
        self.row_bytes = 8 * sum(self._strides)
        self._budget = budget
        self._background = background
        self._lock = threading.Lock()
        self._stock = PadStock()
        self._coming: Future[PadStock] | None = None
        self._spares = BlockLender(2)  # a long call uses two blocks in turn
        self._ahead = sizes.least_ahead
        self._blocks_of_this_size = 0
        self._prepared = 0
        with budget.lock:
            budget.charge(self, reserved_bytes(shape, sizes), fixed=True)
            budget.pools.add(self)

    def take(self, rows: int, upcoming: int) -> Pads:
        """Remove `rows` pads for good. The call needs `upcoming` in all, these among them."""
        self._stock.refuse_if_forked()  # before the lock, which a fork may have copied while held
        with self._lock:
            was_prepared, self._prepared = self._prepared > 0, max(0, self._prepared - rows)
            while (ready := self._stock.rows) < rows:
                if not self._collect():
                    self._make_on_demand(upcoming - ready)
            pads = self._stock.take(rows)
            if self._background and not self._coming and not was_prepared:
                self._fetch_ahead(self._background, upcoming - rows, rows)
        return pads

    def drop_scraps(self, rows: int) -> None:
        """Before a call of `rows`: a block's last few pads would keep its memory from the next."""
        self._stock.refuse_if_forked()
        with self._lock:
            left = self._stock.rows
            few = left <= self._ahead // _SCRAPS_IN_A_BLOCK
            if self._sizes.powers_of_two and few and left < rows <= self._ahead:
                self._stock.clear()

    def prepare(self, rows: int) -> None:
        """Have at least `rows` pads ready."""
        self._stock.refuse_if_forked()
        with self._lock:
            self._collect()
            missing, largest = max(0, rows - self._stock.rows), self._sizes.largest
            whole, rest = divmod(missing, largest)
            last = [self._block_rows(rest)] if rest else []
            needed = (whole * largest + sum(last)) * self.row_bytes
            with self._budget.lock:
                reusable = self._spares.nbytes
                if not self._budget.make_room(needed - reusable, prepared_too=False):
                    raise InputError(
                        f"pads for {missing:,} more rows take {size_text(needed)}, and memory= "
                        f"leaves {size_text(max(0, self._budget.free + reusable))}"
                    )
                blanks = [self._allocate(count) for count in [largest] * whole + last]
            for blank in blanks:
                self._stock.make(self._maker, blank)
            self._prepared = max(self._prepared, rows)

    def reclaim(self, *, prepared_too: bool) -> None:
        if self._lock.acquire(blocking=False):  # a pool at work keeps what it has
            if prepared_too or not self._prepared:
                self._stock.clear()
                self._coming, self._prepared = None, 0
            self._spares.clear()
            self._lock.release()

    def _block_rows(self, wanted: int) -> int:
        rows = 1 << (wanted - 1).bit_length() if self._sizes.powers_of_two else wanted
        return min(max(rows, self._sizes.smallest), self._sizes.largest)

    def _make_on_demand(self, upcoming: int) -> None:
        rows = max(upcoming, self._ahead)
        if not self._background:
            self._ahead = min(self._next_size(rows, upcoming), self._sizes.most_ahead)
        self._stock.make(self._maker, self._allocate_what_fits(rows))

    def _next_size(self, rows: int, upcoming: int) -> int:
        """Larger blocks are cheaper by the row, but take new memory and may go unused.

        So a size is kept until its blocks' fixed costs add up to about what a change would risk.
        """
        self._blocks_of_this_size += 1
        if self._blocks_of_this_size * _ROWS_EARNED_BY_A_BLOCK < rows:
            return rows
        self._blocks_of_this_size = 0
        return min(4 * rows, max(rows, _CALLS_AHEAD * upcoming))

    def _fetch_ahead(self, background: Background, upcoming: int, taken: int) -> None:
        """For the rest of this call, or else for the next few like it."""
        ready = self._stock.rows
        if ready < max(upcoming, 4 * taken):
            most = _FETCHED_AHEAD_BYTES // self._budget.bytes_per_row
            rows = upcoming - ready if upcoming > ready else min(32 * taken, most - ready)
            if upcoming > ready or rows >= max(1, min(taken, most // 2), ready):
                self._coming = background(lambda: self._make_apart(rows))

    def _make_apart(self, rows: int) -> PadStock:
        """In a stock of its own, since calls go on using the pool's meanwhile."""
        stock = PadStock()
        stock.make(self._maker, self._allocate_what_fits(rows))
        return stock

    def _collect(self) -> bool:
        """Add the block that is on its way, unless its making has not begun."""
        coming, self._coming = self._coming, None
        if coming and not coming.cancel():
            with contextlib.suppress(CancelledError, UnavailableError):  # the call tries again
                coming.result().move_to(self._stock)
                return True
        return False

    def _allocate_what_fits(self, wanted: int) -> Pads:
        rows, smallest = self._block_rows(wanted), self._sizes.smallest
        with self._budget.lock:
            room = min(self._budget.share, self._budget.free + self._spares.nbytes)
            while rows > smallest and rows * self.row_bytes > room:
                rows //= 2
            return self._allocate(rows, set_aside=rows == smallest)

    def _allocate(self, rows: int, *, set_aside: bool = False) -> Pads:
        block = self._spares.take(rows * self.row_bytes)
        if block is None:
            block = aligned_empty((rows * self.row_bytes,), np.uint8)
            self._budget.charge(block, 0 if set_aside else block.nbytes, fixed=False)
        reusable = self._sizes.powers_of_two and not set_aside
        words = self._spares.lend(block, wanted_back=reusable).view(np.uint64)
        parts = np.split(words, rows * np.cumsum(self._strides[:-1]))
        return Pads(*(part.reshape(rows, -1) for part in parts))


class CallPads:
    """One call's claim on a pool. It counts what is still needed, as chunks come in any order."""

    def __init__(self, pool: PadPool | None, rows: int) -> None:
        self._pool, self._left = pool, rows
        self._lock = threading.Lock()
        if pool:
            pool.drop_scraps(rows)

    def take(self, rows: int) -> Pads:
        if not self._pool:
            return NO_PADS
        with self._lock:
            upcoming = max(self._left, rows)  # a retried chunk takes pads twice
            self._left -= rows
            return self._pool.take(rows, upcoming)


def _strides(shape: ProductShape, sizes: BlockSizes) -> tuple[int, int, int]:
    """The words in a row of each part of `Pads`."""
    inputs = _stride(shape.inputs)
    return inputs, _stride(shape.outputs), inputs if sizes.wide else 0


def _stride(columns: int) -> int:
    """An odd number of cache lines. Columns are written twice as fast as at a power of two."""
    return padded(columns) | LANES
