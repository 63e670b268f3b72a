"""Trying again while a failure may pass."""

import math
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import Message

from veilmul.net.channel import Interrupted
from veilmul.net.link import Link
from veilmul.net.stored import StoredMatrix
from veilmul.support.stats import Meter, Tally
from veilmul_common.errors import UnavailableError, VeilmulError

_LAST_TRY_SECONDS = 0.05

_Result = TypeVar("_Result")


class Patience:
    """The pauses between attempts, which go on until `timeout` has passed with no progress.

    A job's workers share one: while any gets on, the others' failures are no reason to stop.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self.progressed()

    @property
    def left(self) -> float | None:
        """Seconds for the next attempt's first reply, or None if nothing has failed."""
        deadline = self._deadline
        return deadline and max(deadline - time.monotonic(), _LAST_TRY_SECONDS)

    def progressed(self) -> None:
        self._deadline: float | None = None
        self._progressed_at = time.monotonic()
        self._pause = 0.0  # the first failure is usually just a stale stream

    def wait(self, error: Interrupted, tally: Tally, wake: threading.Event | None = None) -> None:
        now = time.monotonic()
        stalled_at = max(now - error.waited, self._progressed_at)
        deadline = self._deadline = self._deadline or stalled_at + self._link.timeout
        pause = self._pause * random.uniform(0.5, 1)
        (wake or self._link.closed).wait(min(pause, deadline - now))
        if self._link.closed.is_set():
            raise VeilmulError("the client was closed during the call") from None
        if (self.left or math.inf) <= _LAST_TRY_SECONDS:
            raise UnavailableError(f"{self._link.timed_out()}. Last: {error}") from None
        self._pause = min(1.0, max(0.02, 2 * self._pause))
        tally.counts["retries"] += 1


def upload(link: Link, matrix: StoredMatrix, meter: Meter) -> None:
    seen_uploads = matrix.uploads[link]

    def attempt(seconds: float | None, tally: Tally) -> None:
        with link.stream(seconds) as stream:
            matrix.upload(stream, tally, seen_uploads=seen_uploads)

    _keep_trying(link, meter, attempt, Interrupted)


def call(
    link: Link,
    method: str,
    request: Message,
    meter: Meter,
    *,
    retrying: type[Interrupted] = Interrupted,
) -> bytes:
    """A unary call."""

    def attempt(seconds: float | None, tally: Tally) -> bytes:
        reply = link.call(method, request, seconds)
        tally.counts.update(messages=1, bytes_sent=request.ByteSize(), bytes_received=len(reply))
        return reply

    return _keep_trying(link, meter, attempt, retrying)


def _keep_trying(
    link: Link,
    meter: Meter,
    attempt: Callable[[float | None, Tally], _Result],
    retrying: type[Interrupted],
) -> _Result:
    patience, tally = Patience(link), Tally()
    try:
        while True:
            try:
                return attempt(patience.left, tally)
            except retrying as error:
                patience.wait(error, tally)
    finally:
        meter.add(tally, timed=False)
