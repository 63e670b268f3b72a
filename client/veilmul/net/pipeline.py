"""Running a job's chunks over streams, so that masking, transfer, products and checks overlap."""

import contextlib
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from google.protobuf.message import Message

from veilmul.net.channel import Interrupted
from veilmul.net.link import Link, MatrixMissing, Stream
from veilmul.net.stored import Stored
from veilmul.parallel import CORES
from veilmul.stats import Meter, Tally
from veilmul_common.errors import IntegrityError, UnavailableError, VeilmulError
from veilmul_common.jit import Bytes
from veilmul_common.wire import CHUNK_BYTES

# Two even on one core: the server computes for one stream while it moves the other's bytes.
_STREAMS = min(max(CORES, 2), 8)
_BYTES_IN_FLIGHT = 12 << 20  # for each stream
_LARGEST_CHUNK_BYTES = 4 * CHUNK_BYTES
_CHUNKS_TO_OVERLAP = 8
_MOST_RESTORES = 8  # without a chunk finishing


class Step(NamedTuple):
    """One chunk's requests, the matrix that each names, and what to do with the replies."""

    messages: list[bytes]
    matrices: list[Stored]
    finish: Callable[[list[Bytes], Tally], None]


class Job(NamedTuple):
    """`begin` is called anew for a chunk that is retried, so the retry gets fresh pads."""

    chunks: int
    chunk_bytes: int
    begin: Callable[[int, Tally], Step]
    is_setup: bool = False


def chunk_rows(rows: int, row_bytes: int) -> int:
    """Rows to a message: a power of two, so that chunks seldom straddle blocks of pads.

    Large chunks cost both ends less by the byte, but a job needs several for its stages to overlap.
    """
    size = min(max(rows * row_bytes // _CHUNKS_TO_OVERLAP, CHUNK_BYTES), _LARGEST_CHUNK_BYTES)
    return 1 << (max(1, size // row_bytes).bit_length() - 1)


def run(link: Link, job: Job, meter: Meter) -> None:
    _Run(link, job, meter).finish()


def upload(link: Link, matrix: Stored, meter: Meter) -> None:
    patience, tally, uploads = _Patience(link), Tally(), matrix.uploads[link]
    try:
        while True:
            try:
                with link.stream() as stream:
                    return matrix.upload(stream, tally, seen_uploads=uploads)
            except Interrupted as error:
                patience.wait(error, tally)
    finally:
        meter.add(tally, timed=False)


def call(link: Link, method: str, request: Message, meter: Meter) -> bytes:
    """A unary call, retried while the failure may pass."""
    patience, tally = _Patience(link), Tally()
    try:
        while True:
            try:
                reply = link.call(method, request)
                tally.counts.update(
                    messages=1, bytes_sent=request.ByteSize(), bytes_received=len(reply)
                )
                return reply
            except Interrupted as error:
                patience.wait(error, tally)
    finally:
        meter.add(tally, timed=False)


class _Patience:
    """Backs off between attempts, until `timeout` has passed with no progress."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.progressed()

    def progressed(self) -> None:
        self._deadline: float | None = None
        self._pause = 0.0  # the first failure is usually just a stale stream

    def wait(self, error: Interrupted, tally: Tally) -> None:
        now = time.monotonic()
        deadline = self._deadline = self._deadline or now + self._link.timeout
        if now >= deadline:
            raise UnavailableError(f"{self._link.timed_out()}. Last: {error}") from None
        if self._link.closed.wait(min(self._pause * random.uniform(0.5, 1), deadline - now)):
            raise VeilmulError("the client was closed during the call") from None
        self._pause = min(1.0, max(0.02, 2 * self._pause))
        tally.counts["retries"] += 1


class _Run:
    def __init__(self, link: Link, job: Job, meter: Meter) -> None:
        self._link = link
        self._job = job
        self._meter = meter
        self._unclaimed = iter(range(job.chunks))
        self._claim_lock = threading.Lock()
        self._errors: list[BaseException] = []
        self._streams: set[Stream] = set()
        self._workers = min(_STREAMS, job.chunks)
        most = max(2, _BYTES_IN_FLIGHT // job.chunk_bytes)
        self._window = min(most, -(-job.chunks // self._workers))

    def finish(self) -> None:
        helpers = [
            threading.Thread(target=self._work, daemon=True) for _ in range(1, self._workers)
        ]
        try:
            for helper in helpers:
                helper.start()
            self._work()
            for helper in helpers:
                helper.join()
        except BaseException as error:  # Ctrl-C
            self._fail(error)
        if self._errors:
            # A failed check outranks whatever else went wrong beside it.
            raise next((e for e in self._errors if isinstance(e, IntegrityError)), self._errors[0])

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        for stream in list(self._streams):
            stream.close()

    def _work(self) -> None:
        tally, patience = Tally(), _Patience(self._link)
        mine: deque[int] = deque()
        try:
            while not self._errors:
                try:
                    with self._link.stream() as stream:
                        self._streams.add(stream)
                        try:
                            return self._pump(stream, mine, patience, tally)
                        finally:
                            self._streams.discard(stream)
                except Interrupted as error:
                    if not self._errors:
                        patience.wait(error, tally)
        except BaseException as error:
            self._fail(error)
        finally:
            self._meter.add(tally, timed=not self._job.is_setup)

    def _pump(self, stream: Stream, mine: deque[int], patience: _Patience, tally: Tally) -> None:
        """Keep a window of chunks in flight. `mine` holds those claimed and not yet finished."""
        flying: deque[Step] = deque()
        uploads: dict[Stored, int] = {}
        restores = 0
        while not self._errors:
            if len(flying) < self._window and (len(flying) < len(mine) or self._claim(mine)):
                step = self._job.begin(mine[len(flying)], tally)
                for matrix, message in zip(step.matrices, step.messages, strict=True):
                    uploads.setdefault(matrix, matrix.uploads[self._link])
                    stream.send(message, tally)
                step.messages.clear()  # frees each as soon as gRPC has it
                flying.append(step)
                continue
            if not flying:
                return
            replies: list[Bytes] = []
            try:
                for _ in flying[0].matrices:
                    replies.append(stream.receive(tally))
            except MatrixMissing:
                restores += 1
                if restores > _MOST_RESTORES:
                    raise UnavailableError("the server keeps losing the matrix") from None
                lost = flying[0].matrices[len(replies)]
                flying.clear()
                _discard_replies(stream, tally)
                lost.upload(stream, tally, seen_uploads=uploads.pop(lost))
                tally.counts["retries"] += 1
                continue
            tally.lap("wait")
            flying.popleft().finish(replies, tally)
            mine.popleft()
            restores = 0
            patience.progressed()

    def _claim(self, mine: deque[int]) -> bool:
        with self._claim_lock:
            index = next(self._unclaimed, None)
        if index is not None:
            mine.append(index)
        return index is not None


def _discard_replies(stream: Stream, tally: Tally) -> None:
    while stream.unanswered:
        with contextlib.suppress(MatrixMissing):
            stream.receive(tally)
