"""One-time pads. A pool hands each row out once, across threads, retries and forks."""

import os
import threading
import weakref
from collections import deque
from typing import NamedTuple, Protocol

import numpy as np

from veilmul.secret.budget import Budget
from veilmul.secret.lanes import LANES, aligned_empty
from veilmul.secret.ring import padded
from veilmul_common.errors import InputError, VeilmulError
from veilmul_common.jit import Words
from veilmul_common.sizes import size_text


class Pads(NamedTuple):
    """R + e and W·R for the same rows. Each may have spare columns on the right."""

    inputs: Words
    outputs: Words

    @property
    def rows(self) -> int:
        return len(self.inputs)


NO_PADS = Pads(np.empty((0, 0), np.uint64), np.empty((0, 0), np.uint64))


class PadSource(Protocol):
    smallest_block: int
    largest_block: int

    def fill(self, pads: Pads) -> None:
        """Overwrite a block, whose row count is a power of two, with fresh pads."""


def pad_row_bytes(outputs: int, inputs: int) -> int:
    return 8 * (_stride(inputs) + _stride(outputs))


def _stride(columns: int) -> int:
    """An odd number of cache lines. Columns are written twice as fast as at a power of two."""
    return padded(columns) | LANES


class PadPool:
    def __init__(self, source: PadSource, outputs: int, inputs: int, budget: Budget) -> None:
        self._source = source
        self._widths = _stride(inputs), _stride(outputs)
        self.row_bytes = pad_row_bytes(outputs, inputs)
        self._budget = budget
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._ready: deque[Pads] = deque()
        self._spare: deque[Words] = deque(maxlen=1)  # fresh memory costs a third of a pad
        self._ahead = source.smallest_block
        self._prepared = 0
        with budget.lock:
            # Two smallest blocks are set aside, so that a call never has to wait for memory.
            budget.charge(self, self.least_bytes(source, outputs, inputs), fixed=True)
            budget.pools.add(self)

    @staticmethod
    def least_bytes(source: PadSource | type[PadSource], outputs: int, inputs: int) -> int:
        return 2 * source.smallest_block * pad_row_bytes(outputs, inputs)

    @property
    def ready_rows(self) -> int:
        return sum(block.rows for block in list(self._ready))

    def take(self, rows: int, upcoming: int) -> Pads:
        """Remove `rows` pads for good. The call needs `upcoming` in all, these among them."""
        self._refuse_if_forked()
        pieces = []
        with self._lock:
            self._prepared = max(0, self._prepared - rows)
            while rows:
                block = self._ready.popleft() if self._ready else self._make_on_demand(upcoming)
                if block.rows > rows:
                    self._ready.appendleft(Pads(block.inputs[rows:], block.outputs[rows:]))
                    block = Pads(block.inputs[:rows], block.outputs[:rows])
                pieces.append(block)
                rows -= block.rows
                upcoming -= block.rows
        return (
            pieces[0] if len(pieces) == 1 else Pads(*map(np.concatenate, zip(*pieces, strict=True)))
        )

    def prepare(self, rows: int) -> None:
        """Have at least `rows` pads ready."""
        self._refuse_if_forked()
        with self._lock:
            missing = max(0, rows - self.ready_rows)
            whole, rest = divmod(missing, self._source.largest_block)
            last = [self._block_rows(rest)] if rest else []
            needed = (whole * self._source.largest_block + sum(last)) * self.row_bytes
            with self._budget.lock:
                reusable = sum(spare.nbytes for spare in list(self._spare))
                if not self._budget.make_room(needed - reusable, prepared_too=False):
                    raise InputError(
                        f"pads for {missing:,} more rows take {size_text(needed)}, and memory= "
                        f"leaves {size_text(max(0, self._budget.free + reusable))}"
                    )
                blocks = [self._allocate(n) for n in [self._source.largest_block] * whole + last]
            for block in blocks:
                self._source.fill(block)
                self._ready.append(block)
            self._prepared = max(self._prepared, rows)

    def reclaim(self, *, prepared_too: bool) -> None:
        if self._lock.acquire(blocking=False):  # a pool at work keeps what it has
            if prepared_too or not self._prepared:
                self._ready.clear()
            self._spare.clear()
            self._lock.release()

    def _refuse_if_forked(self) -> None:
        if os.getpid() != self._process:
            raise VeilmulError("pads cannot cross a fork: connect again in the new process")

    def _block_rows(self, wanted: int) -> int:
        rows = 1 << (wanted - 1).bit_length()
        return min(max(rows, self._source.smallest_block), self._source.largest_block)

    def _make_on_demand(self, upcoming: int) -> Pads:
        rows = self._block_rows(max(upcoming, self._ahead))
        if upcoming <= self._ahead:  # small calls that keep coming earn larger, cheaper blocks
            self._ahead = self._block_rows(4 * self._ahead)
        with self._budget.lock:
            reusable = sum(spare.nbytes for spare in list(self._spare))
            room = min(self._budget.share, self._budget.free + reusable)
            while rows > self._source.smallest_block and rows * self.row_bytes > room:
                rows //= 2
            block = self._allocate(rows, set_aside=rows == self._source.smallest_block)
        self._source.fill(block)
        return block

    def _allocate(self, rows: int, *, set_aside: bool = False) -> Pads:
        memory = self._spare.pop() if self._spare else None
        if memory is None or memory.nbytes != rows * self.row_bytes:
            memory = None  # let go before the next is made
            memory = aligned_empty((rows * self.row_bytes // 8,), np.uint64)
            self._budget.charge(memory, 0 if set_aside else memory.nbytes, fixed=False)
        # Every slice of the block keeps `lease` alive, so memory is reused only after the last.
        lease = np.frombuffer(memory.data, np.uint64)
        if not set_aside:
            weakref.finalize(lease, self._spare.append, memory)
        split = rows * self._widths[0]
        return Pads(lease[:split].reshape(rows, -1), lease[split:].reshape(rows, -1))
