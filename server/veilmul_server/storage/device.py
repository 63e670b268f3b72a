"""The matrices that are on the device, within a budget."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable

from veilmul_common.arrays import Bytes
from veilmul_common.sizes import size_text
from veilmul_server.engine import OUT_OF_MEMORY, Engine, Operand, OperandLost
from veilmul_server.errors import OverQuota, Refusal
from veilmul_server.storage.tiers import Entry


class Device:
    """The matrices that are loaded on the engine, within its budget.

    Only copies live here, so any of them can be dropped at any time.
    """

    def __init__(self, engine: Engine, budget: int) -> None:
        self._engine = engine
        self._budget = budget
        self._lock = threading.Lock()  # never held during a load: every product takes it
        self._hot: OrderedDict[Entry, Operand] = OrderedDict()  # the one used last is last
        self._arriving = 0  # bytes being loaded
        self._set_aside = 0
        self.used = 0

    def require_fit(self, size: int) -> None:
        if size > self._budget:
            raise OverQuota(
                f"a matrix of {size_text(size)} does not fit the server's device memory of "
                f"{size_text(self._budget)}"
            )

    def use(self, entry: Entry, product: Callable[[Operand], Bytes]) -> Bytes:
        """Run a product, and once more if memory ran out or a worker had lost its part."""
        try:
            return product(self._operand(entry))
        except OperandLost:
            self.drop(entry)
        except OUT_OF_MEMORY:
            self.clear()
        # Out here the failed attempt's tensors are free; in the handler its traceback holds them.
        return product(self._operand(entry))

    def warm(self, entry: Entry) -> None:
        """Load ahead of the first product, which would hold the device meanwhile.

        Only into free room: an upload must not push out what others are using.
        """
        with contextlib.suppress(Refusal, *OUT_OF_MEMORY):  # the first product will report it
            self._load(entry, may_evict=False)

    def set_aside(self, nbytes: int) -> None:
        """Keep so much of the budget free for another use, in place of what was before."""
        with self._lock:
            self._set_aside = nbytes
            self._evict_down_to(self._budget - nbytes)

    def drop(self, entry: Entry) -> None:
        with self._lock:
            if operand := self._hot.pop(entry, None):
                self.used -= operand.nbytes

    def clear(self) -> None:
        with self._lock:
            self._evict_down_to(-1)

    def _operand(self, entry: Entry) -> Operand:
        operand = self._load(entry, may_evict=True)
        assert operand is not None
        return operand

    def _load(self, entry: Entry, *, may_evict: bool) -> Operand | None:
        with entry.loading:
            size = entry.matrix.nbytes  # near the operand's, which is known only once it is made
            with self._lock:
                if entry in self._hot:
                    self._hot.move_to_end(entry)
                    return self._hot[entry]
                self.require_fit(size)
                room = self._budget - self._set_aside - self._arriving - size
                if self.used > room and not may_evict:
                    return None
                self._evict_down_to(room)
                self._arriving += size
            try:
                operand = self._engine.load(entry.matrix)
            finally:
                with self._lock:
                    self._arriving -= size
            self.require_fit(operand.nbytes)
            with self._lock:
                room = self._budget - self._set_aside - operand.nbytes
                if not entry.forgotten and (may_evict or self.used <= room):
                    self._evict_down_to(room)
                    self._hot[entry] = operand
                    self.used += operand.nbytes
            return operand

    def _evict_down_to(self, nbytes: int) -> None:
        while self._hot and self.used > nbytes:
            self.used -= self._hot.popitem(last=False)[1].nbytes
