"""Whose turn it is on the device."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from veilmul_common.jit import Bytes

URGENCIES = ("urgent", "normal", "batch")

_LONGEST_WAIT_SECONDS = 1.0
_MERGED_ROWS = 64  # past this, merging saves little and delays urgent work


@dataclass(eq=False)
class Task:
    """One chunk of rows. Tasks with an equal `kind` can be joined and given to one `compute`."""

    tenant: str
    urgency: int  # an index into URGENCIES
    kind: Hashable
    values: Bytes
    compute: Callable[[Bytes], Bytes]
    wanted: Callable[[], bool]
    arrived: float = field(default_factory=time.monotonic)
    woken: threading.Lock = field(default_factory=threading.Lock)
    outcome: Bytes | Exception | None = None


class FairPolicy:
    """The most urgent class first; within it, the tenant that has had the least device time.

    A class that has waited a second without a turn gets one, so nothing starves.
    """

    def __init__(self) -> None:
        self._work: defaultdict[tuple[int, str], float] = defaultdict(float)
        self._floor = [0.0] * len(URGENCIES)
        self._last_turn = [0.0] * len(URGENCIES)

    def pick(self, waiting: list[Task]) -> Task:
        """`waiting` is in order of arrival."""
        now = time.monotonic()

        def starved(task: Task) -> bool:
            since = max(task.arrived, self._last_turn[task.urgency])
            return now - since > _LONGEST_WAIT_SECONDS

        urgency = min(task.urgency for task in [*filter(starved, waiting)] or waiting)
        chosen = min((task for task in waiting if task.urgency == urgency), key=self._standing)
        self._floor[urgency] = self._standing(chosen)
        self._last_turn[urgency] = now
        return chosen

    def companions(self, leader: Task, waiting: list[Task]) -> list[Task]:
        """Small tasks that can share the leader's pass over the matrix."""
        rows, joined = len(leader.values), []
        for task in waiting:
            room = min(_MERGED_ROWS // 4, _MERGED_ROWS - rows)
            if task.kind == leader.kind and len(task.values) <= room:
                rows += len(task.values)
                joined.append(task)
        return joined

    def charge(self, task: Task, seconds: float) -> None:
        self._work[task.urgency, task.tenant] = self._standing(task) + seconds

    def _standing(self, task: Task) -> float:
        # The floor keeps a tenant from saving up credit while it is idle.
        return max(self._work[task.urgency, task.tenant], self._floor[task.urgency])
