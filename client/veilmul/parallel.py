"""The client's threads: kernels, which release the GIL, on all cores, and errands on one."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numba

CORES: int = numba.config.NUMBA_NUM_THREADS  # follows CPU affinity and NUMBA_NUM_THREADS

_Result = TypeVar("_Result")


def share_out(work: Callable[[range], None], count: int, *, grain: int = 1) -> None:
    """Call `work` on slices of `range(count)`, using a thread for at least `grain` items."""
    threads = min(CORES, count // grain)
    if threads <= 1:
        work(range(count))
        return
    shares = [range(count * i // threads, count * (i + 1) // threads) for i in range(threads)]
    # No standing pool: its threads would not survive a fork.
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(work, shares[1:])
        work(shares[0])
        list(others)


class Errands:
    """Work done in turn on one thread, which never keeps the process from ending.

    `submit` takes no shared lock, so a finaliser may call it.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._queue = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="veilmul-errands", daemon=True).start()

    def submit(self, work: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        self._queue.put((work, future))
        return future

    def stop(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        errand = self._queue.get()
        if errand and errand[1].set_running_or_notify_cancel():
            work, future = errand
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
        return errand is not None
