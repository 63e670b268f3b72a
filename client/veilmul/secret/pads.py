"""One-time pads. A pool hands each row out once, across threads, retries and forks."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import NamedTuple

import numpy as np

from veilmul.secret.budget import Budget
from veilmul.secret.lanes import LANES, aligned_empty
from veilmul.secret.ring import padded
from veilmul.secret.spares import Spares
from veilmul_common.errors import InputError, UnavailableError, VeilmulError
from veilmul_common.jit import Words
from veilmul_common.sizes import size_text

_BLOCK_VALUES = 1 << 21
_CALLS_AHEAD = 1024  # shared by so many, a block's fixed cost is small beside their round trips
_ROWS_EARNED_BY_A_BLOCK = 256
_SCRAPS_IN_A_BLOCK = 16
_FETCHED_AHEAD_BYTES = 96 << 20  # for all pools together, which keeps a dealer's client thin


class Pads(NamedTuple):
    """R + e and W·R for the same rows. Each may have spare columns on the right."""

    inputs: Words
    outputs: Words

    @property
    def rows(self) -> int:
        return len(self.inputs)


NO_PADS = Pads(np.empty((0, 0), np.uint64), np.empty((0, 0), np.uint64))

Background = Callable[[Callable[[], Pads]], Future[Pads]]


class PadSource:
    smallest_block = 1
    least_ahead, most_ahead = 1, 32  # rows to make for calls that may never come
    fixed_sizes = False  # blocks have a power of two of rows, so their memory is worth reusing

    def __init__(self, outputs: int, inputs: int) -> None:
        self.outputs, self.inputs = outputs, inputs
        self.largest_block = min(max(_BLOCK_VALUES // max(outputs, inputs), 1), 256)

    def fill(self, pads: Pads) -> None:
        """Overwrite a block with fresh pads."""
        raise NotImplementedError

    @classmethod
    def least_bytes(cls, outputs: int, inputs: int) -> int:
        """Two smallest blocks are set aside, so that a call never has to wait for memory."""
        return 2 * cls.smallest_block * 8 * (_stride(inputs) + _stride(outputs))


class PadPool:
    """With `background`, the next block is fetched while this one is in use."""

    def __init__(self, source: PadSource, budget: Budget, background: Background | None = None):
        self._source = source
        self._widths = _stride(source.inputs), _stride(source.outputs)
        self.row_bytes = 8 * sum(self._widths)
        self._budget = budget
        self._background = background
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._ready: deque[Pads] = deque()
        self._coming: Future[Pads] | None = None
        self._spares = Spares(2)  # a long call uses two blocks in turn
        self._ahead = source.least_ahead
        self._blocks_of_this_size = 0
        self._prepared = 0
        with budget.lock:
            budget.charge(self, source.least_bytes(source.outputs, source.inputs), fixed=True)
            budget.pools.add(self)

    def take(self, rows: int, upcoming: int) -> Pads:
        """Remove `rows` pads for good. The call needs `upcoming` in all, these among them."""
        self._refuse_if_forked()
        pieces, wanted = [], rows
        with self._lock:
            was_prepared, self._prepared = self._prepared > 0, max(0, self._prepared - rows)
            while wanted:
                if not self._ready and not self._collect():
                    self._ready.append(self._make_on_demand(upcoming))
                block = self._ready.popleft()
                if block.rows > wanted:
                    self._ready.appendleft(Pads(block.inputs[wanted:], block.outputs[wanted:]))
                    block = Pads(block.inputs[:wanted], block.outputs[:wanted])
                pieces.append(block)
                wanted -= block.rows
                upcoming -= block.rows
            if self._background and not self._coming and not was_prepared:
                self._fetch_ahead(self._background, upcoming, rows)
        if len(pieces) == 1:
            return pieces[0]
        return Pads(*map(np.concatenate, zip(*pieces, strict=True)))

    def drop_scraps(self, rows: int) -> None:
        """Before a call of `rows`: a block's last few pads would keep its memory from the next."""
        self._refuse_if_forked()
        with self._lock:
            left = self._ready_rows()
            few = left <= self._ahead // _SCRAPS_IN_A_BLOCK
            if self._source.fixed_sizes and few and left < rows <= self._ahead:
                self._ready.clear()

    def prepare(self, rows: int) -> None:
        """Have at least `rows` pads ready."""
        self._refuse_if_forked()
        with self._lock:
            self._collect()
            missing, largest = max(0, rows - self._ready_rows()), self._source.largest_block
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
                blocks = [self._allocate(count) for count in [largest] * whole + last]
            for block in blocks:
                self._ready.append(self._filled(block))
            self._prepared = max(self._prepared, rows)

    def reclaim(self, *, prepared_too: bool) -> None:
        if self._lock.acquire(blocking=False):  # a pool at work keeps what it has
            if prepared_too or not self._prepared:
                self._ready.clear()
                self._coming, self._prepared = None, 0
            self._spares.clear()
            self._lock.release()

    def _refuse_if_forked(self) -> None:
        if os.getpid() != self._process:
            raise VeilmulError("pads cannot cross a fork, or both processes would use them")

    def _ready_rows(self) -> int:
        return sum(block.rows for block in self._ready)

    def _block_rows(self, wanted: int) -> int:
        rows = 1 << (wanted - 1).bit_length() if self._source.fixed_sizes else wanted
        return min(max(rows, self._source.smallest_block), self._source.largest_block)

    def _make_on_demand(self, upcoming: int) -> Pads:
        rows = max(upcoming, self._ahead)
        if not self._background:
            self._ahead = min(self._next_size(rows, upcoming), self._source.most_ahead)
        return self._filled(self._allocate_what_fits(rows))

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
        ready = self._ready_rows()
        if ready < max(upcoming, 4 * taken):
            stock = _FETCHED_AHEAD_BYTES // self._budget.bytes_a_row
            rows = upcoming - ready if upcoming > ready else min(32 * taken, stock - ready)
            if upcoming > ready or rows >= max(1, min(taken, stock // 2), ready):
                self._coming = background(lambda: self._filled(self._allocate_what_fits(rows)))

    def _collect(self) -> bool:
        """Add the block that is on its way, unless its making has not begun."""
        coming, self._coming = self._coming, None
        if coming and not coming.cancel():
            with contextlib.suppress(CancelledError, UnavailableError):  # the call tries again
                self._ready.append(coming.result())
                return True
        return False

    def _filled(self, block: Pads) -> Pads:
        self._source.fill(block)
        return block

    def _allocate_what_fits(self, wanted: int) -> Pads:
        rows, smallest = self._block_rows(wanted), self._source.smallest_block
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
        reusable = self._source.fixed_sizes and not set_aside
        words = self._spares.lend(block, wanted_back=reusable).view(np.uint64)
        split = rows * self._widths[0]
        return Pads(words[:split].reshape(rows, -1), words[split:].reshape(rows, -1))


class Draw:
    """One call's pads. It counts those still needed, since threads take chunks in any order."""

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


def _stride(columns: int) -> int:
    """An odd number of cache lines. Columns are written twice as fast as at a power of two."""
    return padded(columns) | LANES
