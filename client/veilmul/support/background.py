"""Work that no caller waits for, such as fetching pads ahead."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class BackgroundThread:
    """A thread that does what it is given in turn, and never keeps the process from ending.

    `submit` takes no shared lock, so a finaliser may call it.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._queue = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="veilmul-background", daemon=True).start()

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
        task = self._queue.get()
        if task and task[1].set_running_or_notify_cancel():
            work, future = task
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
        return task is not None
