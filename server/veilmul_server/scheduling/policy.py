"""Whose turn it is on the device."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from veilmul_common.arrays import Bytes

URGENCIES = ("urgent", "normal", "batch")

_LONGEST_WAIT_SECONDS = 1.0
_LONGEST_WAIT_TURNS = 8  # too, or with slow chunks every class would always be overdue
_CREDIT_SECONDS = 0.25  # kept by a tenant that is between chunks when its turn comes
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
    """The rule for whose turn it is on the device.

    The most urgent class first; within it, the tenant that has had the least device time.

    A class that has been passed over for a second and eight turns gets one, so nothing starves.
    """

    def __init__(self) -> None:
        self._work: defaultdict[tuple[int, str], float] = defaultdict(float)
        self._floor = [0.0] * len(URGENCIES)
        self._passed_over: dict[int, tuple[float, int]] = {}  # by class: since when, how often

    def pick(self, waiting: list[Task]) -> Task:
        """`waiting` is in order of arrival."""
        urgency = self._next_class({task.urgency for task in waiting})
        chosen = min((task for task in waiting if task.urgency == urgency), key=self._standing)
        self._floor[urgency] = max(self._floor[urgency], self._standing(chosen) - _CREDIT_SECONDS)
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

    def _next_class(self, classes: set[int]) -> int:
        now = time.monotonic()
        waits = {urgency: self._passed_over.get(urgency, (now, 0)) for urgency in classes}
        overdue = [
            urgency
            for urgency, (since, turns) in waits.items()
            if now - since >= _LONGEST_WAIT_SECONDS and turns >= _LONGEST_WAIT_TURNS
        ]
        chosen = min(overdue or classes)
        del waits[chosen]
        self._passed_over = {other: (since, turns + 1) for other, (since, turns) in waits.items()}
        return chosen

    def _standing(self, task: Task) -> float:
        # The floor keeps a tenant from saving up more credit while it is idle.
        return max(self._work[task.urgency, task.tenant], self._floor[task.urgency])
