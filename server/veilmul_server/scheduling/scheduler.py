"""Taking turns on the device.

There is no device thread, because handing a task to one would cost a small call a fifth of its
time. The handler whose turn it is computes, for itself and for any tasks merged with its own, and
then wakes the next.
"""

import threading
import time
import traceback
from collections import deque

import numpy as np

from veilmul_common.arrays import Bytes
from veilmul_server.errors import Abandoned, Overloaded
from veilmul_server.runtime.metrics import Metrics
from veilmul_server.scheduling.policy import FairPolicy, Task

_LOAD_SECONDS = 10


class Scheduler:
    """The queue for the device. Its policy says whose turn it is."""

    def __init__(self, policy: FairPolicy, metrics: Metrics, queue_limit: int) -> None:
        self._policy = policy
        self._metrics = metrics
        self._queue_limit = queue_limit
        self._lock = threading.Lock()
        self._waiting: list[Task] = []
        self._busy = False
        self._worked: deque[list[float]] = deque(maxlen=_LOAD_SECONDS)  # [second, busy time]
        metrics.queue_depth.set_function(lambda: self.queued)

    @property
    def queued(self) -> int:
        return len(self._waiting)

    @property
    def busy_share(self) -> float:
        since = time.monotonic() - _LOAD_SECONDS
        worked = sum(busy for second, busy in list(self._worked) if second > since)
        return min(1.0, worked / _LOAD_SECONDS)

    def run(self, task: Task) -> Bytes:
        """Wait for a turn and return the task's product."""
        task.woken.acquire()
        with self._lock:
            if self._is_full_for(task):
                self._drop_unwanted()
            if self._is_full_for(task):
                raise Overloaded("the server's queue is full")
            self._waiting.append(task)
            if not self._busy:
                self._pass_turn()
        task.woken.acquire()
        if task.outcome is None:
            self._lead(task)
        if isinstance(task.outcome, np.ndarray):
            return task.outcome
        try:
            raise task.outcome or Abandoned()
        finally:
            task.outcome = None  # its traceback holds the task, so this would be a cycle

    def _is_full_for(self, task: Task) -> bool:
        """Bounded for each tenant and class, so that no bulk job can shut others out."""
        ahead = sum((t.tenant, t.urgency) == (task.tenant, task.urgency) for t in self._waiting)
        return ahead >= self._queue_limit

    def _drop_unwanted(self) -> None:
        for task in [task for task in self._waiting if not task.wanted()]:
            self._waiting.remove(task)
            task.outcome = Abandoned("the call was cancelled or its deadline passed")
            task.woken.release()

    def _pass_turn(self) -> None:
        self._drop_unwanted()
        self._busy = bool(self._waiting)
        if self._busy:
            task = self._policy.pick(self._waiting)
            self._waiting.remove(task)
            task.woken.release()

    def _lead(self, leader: Task) -> None:
        with self._lock:
            companions = self._policy.companions(leader, self._waiting)
            for task in companions:
                self._waiting.remove(task)
        batch, start = [leader, *companions], time.monotonic()
        rows = sum(len(task.values) for task in batch)
        try:
            if not _compute(batch) and companions:
                for task in batch:  # alone, so that no call fails for another's sake
                    _compute([task])
        finally:
            now = time.monotonic()
            with self._lock:
                for task in batch:
                    self._policy.charge(task, (now - start) * len(task.values) / rows)
                if not self._worked or self._worked[-1][0] != now // 1:
                    self._worked.append([now // 1, 0.0])
                self._worked[-1][1] += now - start
                self._pass_turn()
            for task in companions:
                task.woken.release()
        for task in batch:
            self._metrics.queue_seconds.observe(start - task.arrived)
        self._metrics.compute_seconds.observe(now - start)
        self._metrics.batch_rows.observe(rows)


def _compute(batch: list[Task]) -> bool:
    """Give each task its outcome, and say whether that is a product."""
    try:
        parts = [task.values for task in batch]
        result, row = batch[0].compute(np.concatenate(parts) if parts[1:] else parts[0]), 0
        for task in batch:
            task.outcome = result[row : row + len(task.values)]
            row += len(task.values)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # they hold the attempt's device memory
        for task in batch:
            task.outcome = error
        return False
    return True
