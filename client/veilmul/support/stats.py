"""What a client has done so far."""

import threading
import time
from dataclasses import dataclass

STAGES = ("setup", "pads", "encode", "mask", "wait", "unmask")


@dataclass(frozen=True)
class Stats:
    """A snapshot of a client's counters. Subtract an earlier one to see what happened between."""

    calls: int
    """Calls of a matrix that reached the server. Each costs one round trip's delay."""
    rows: int
    """The caller's rows in those calls."""
    products_checked: int
    """Row products that passed the check, with filler rows and high precision's extra products."""
    messages: int
    bytes_sent: int
    bytes_received: int
    retries: int
    seconds: dict[str, float]
    """Time by stage, summed over threads. `wait` is time on the link and the server.

    The check is part of `mask` and `unmask`. So is encoding, in a matrix's standard precision.
    """

    def __sub__(self, earlier: "Stats") -> "Stats":
        counts = {name: getattr(self, name) - getattr(earlier, name) for name in _COUNTS}
        seconds = {stage: self.seconds[stage] - earlier.seconds[stage] for stage in STAGES}
        return Stats(**counts, seconds=seconds)


_COUNTS = tuple(name for name in Stats.__annotations__ if name != "seconds")


class Tally:
    """One thread's counts and stage times, which need no lock."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(_COUNTS, 0)
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self._last = time.perf_counter()

    def lap(self, stage: str) -> None:
        """Put the time since the last lap down to `stage`."""
        now = time.perf_counter()
        self.seconds[stage] += now - self._last
        self._last = now


class Meter:
    """The sum of all threads' tallies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._total = Tally()

    def add(self, tally: Tally, *, timed: bool = True) -> None:
        with self._lock:
            for name, count in tally.counts.items():
                self._total.counts[name] += count
            for stage, seconds in tally.seconds.items() if timed else ():
                self._total.seconds[stage] += seconds

    def snapshot(self) -> Stats:
        with self._lock:
            return Stats(**self._total.counts, seconds=dict(self._total.seconds))
