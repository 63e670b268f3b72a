"""What a suite is given, and what it gives back."""

import contextlib
import ctypes
import gc
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import veilmul
from veilmul.bench.relay import relayed
from veilmul.embedded import EmbeddedServer
from veilmul.net.channel import Endpoint

_PEAK_RESET = Path("/proc/self/clear_refs")

Row = dict[str, Any]
"""Keys that end in `_s` hold seconds, and those in `_bytes` bytes. None is "not measured"."""


@dataclass
class ResultTable:
    """One table of a benchmark's results."""

    title: str
    note: str
    rows: list[Row] = field(default_factory=list)


@dataclass(frozen=True)
class Bench:
    """The setting of a benchmark: its server, its link and what the user asked for.

    A suite is a module in `suites` with `run(bench) -> Iterator[ResultTable]`.
    """

    endpoint: Endpoint
    server_cores: list[int]
    quick: bool = False
    delay: float = 0.0  # seconds there and back
    bandwidth: float = 0.0  # bits a second each way; 0 for no limit
    case: dict[str, Any] = field(default_factory=dict)  # what the user asked for, if anything

    @contextlib.contextmanager
    def connect(self, **options: Any) -> Iterator[veilmul.Client]:
        with (
            relayed(self.endpoint.address, self.delay, self.bandwidth) as address,
            veilmul.connect(
                **{**vars(self.endpoint), "address": address, "timeout": 600, **options}
            ) as client,
        ):
            yield client

    def start_server(self, *module: str, **settings: Any) -> EmbeddedServer:
        with held_to(self.server_cores):
            return EmbeddedServer(*module, **settings)


class Timing(NamedTuple):
    """The seconds that some work took, on the clock and of this process's CPU."""

    wall: float
    cpu: float


def time_once(work: Callable[[], object]) -> Timing:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return Timing(time.perf_counter() - wall, time.process_time() - cpu)


def time_calls(
    work: Callable[[], object], *, before: Callable[[], object] = int, seconds: float = 1.0
) -> list[Timing]:
    """Call for about `seconds`: five times at least, or fewer if that takes ten times as long."""
    time.sleep(0.15)  # BLAS threads spin after their last product, and would be counted
    timings: list[Timing] = []
    spent = 0.0
    while spent < seconds * (10 if len(timings) < 5 else 1) and len(timings) < 5000:
        before()
        timings.append(time_once(work))
        spent += timings[-1].wall
    return timings


def median(timings: list[Timing]) -> Timing:
    return Timing(*map(statistics.median, zip(*timings, strict=True)))


def mean(timings: list[Timing]) -> Timing:
    return Timing(*map(statistics.fmean, zip(*timings, strict=True)))


@contextlib.contextmanager
def held_to(cores: list[int]) -> Iterator[None]:
    """Processes started inside this run on `cores`."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


class MemoryWatch:
    """A watch on how far resident memory has peaked since the watch was made."""

    def __init__(self) -> None:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or what earlier cases freed would come free of charge
        self._start: int | None = None
        with contextlib.suppress(OSError, IndexError):  # sandboxes such as gVisor keep no peak
            _PEAK_RESET.write_text("5")
            self._start = self._peak()

    def growth(self, beyond: int = 0) -> int | None:
        """Less `beyond` bytes, or None where it cannot be measured."""
        return None if self._start is None else max(0, self._peak() - self._start - beyond)

    @staticmethod
    def _peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
