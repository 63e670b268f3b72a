"""Running a job's chunks over streams, so that masking, transfer, products and checks overlap."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from veilmul.net.channel import Interrupted
from veilmul.net.link import Link, MatrixMissing, Stream
from veilmul.net.retries import Patience
from veilmul.net.stored import StoredMatrix
from veilmul.support.stats import Meter, Tally
from veilmul_common.arrays import Bytes
from veilmul_common.errors import IntegrityError, UnavailableError
from veilmul_common.jit.threads import CORES
from veilmul_common.protocol.wire import CHUNK_BYTES
from veilmul_common.sizes import ceil_div

# Two even on one core: the server computes for one stream while it moves the other's bytes.
_STREAMS = min(max(CORES, 2), 8)
_BYTES_IN_FLIGHT = 12 << 20  # for each stream
_SMALLEST_CHUNK_BYTES, _LARGEST_CHUNK_BYTES = 2 * CHUNK_BYTES, 4 * CHUNK_BYTES
# The server reads the whole matrix for each chunk, and a hidden one is several times as large.
_ROWS_FOR_A_CIPHERTEXT = 64
_CHUNKS_TO_OVERLAP = 8
_MOST_RESTORES = 8  # for each worker, without a chunk finishing


class Step(NamedTuple):
    """One chunk's requests, the matrix that each names, and what to do with the replies."""

    messages: list[bytes]
    matrices: list[StoredMatrix]
    finish: Callable[[list[Bytes], Tally], None]


class Job(NamedTuple):
    """Work in chunks. `begin` is called anew for a retried chunk, which so gets fresh pads."""

    chunks: int
    chunk_bytes: int
    begin: Callable[[int, Tally], Step]
    is_setup: bool = False


def chunk_rows(rows: int, row_bytes: int, *, hidden: bool = False) -> int:
    """Rows to a message: a power of two, so that chunks seldom straddle blocks of pads.

    Large chunks cost both ends less by the byte, but a job needs several for its stages to overlap.
    """
    share = rows * row_bytes // _CHUNKS_TO_OVERLAP
    largest = _LARGEST_CHUNK_BYTES
    if hidden:
        largest = min(max(largest, _ROWS_FOR_A_CIPHERTEXT * row_bytes), _BYTES_IN_FLIGHT)
    size = min(max(share, _SMALLEST_CHUNK_BYTES), largest)
    return 1 << (max(1, size // row_bytes).bit_length() - 1)


class Pipeline:
    """One run of a job: a few threads, each with a stream and several chunks in flight on it."""

    def __init__(self, link: Link, job: Job, meter: Meter) -> None:
        self._link = link
        self._job = job
        self._meter = meter
        self._patience = Patience(link)
        self._lock = threading.Lock()
        self._unclaimed = deque(range(job.chunks))
        self._unfinished = job.chunks
        self._restores = 0
        self._over = threading.Event()
        self._errors: list[BaseException] = []
        self._streams: set[Stream] = set()
        self._workers = min(_STREAMS, ceil_div(job.chunks, 2))  # one chunk is not worth a thread
        most = max(2, _BYTES_IN_FLIGHT // job.chunk_bytes)
        self._window = min(most, ceil_div(job.chunks, self._workers))

    def run(self) -> None:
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
        if self._unfinished:  # the caller would get memory that nothing wrote
            raise AssertionError("a job ended with chunks left over")

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        if isinstance(error, IntegrityError):  # at once, since other calls are sending meanwhile
            self._link.on_failed_check(error)
        self._over.set()
        with self._lock:  # or a stream might be back in the pool, and another call's by now
            for stream in self._streams:
                stream.close()

    def _work(self) -> None:
        tally = Tally()
        mine: deque[int] = deque()
        try:
            while self._claim(mine):
                try:
                    with self._stream() as stream:
                        return self._pump(stream, mine, tally)
                except Interrupted as error:
                    # A worker whose stream is still open can do these: the server may be draining,
                    # or the tenant at its limit of streams.
                    with self._lock:
                        self._unclaimed.extendleft(reversed(mine))
                    mine.clear()
                    if not self._errors:
                        self._patience.wait(error, tally, wake=self._over)
        except BaseException as error:
            self._fail(error)
        finally:
            self._meter.add(tally, timed=not self._job.is_setup)

    @contextlib.contextmanager
    def _stream(self) -> Iterator[Stream]:
        with self._link.stream(self._patience.left) as stream:
            with self._lock:
                self._streams.add(stream)
            try:
                yield stream
            finally:
                with self._lock:
                    self._streams.remove(stream)

    def _pump(self, stream: Stream, mine: deque[int], tally: Tally) -> None:
        """Keep a window of chunks in flight. `mine` holds those claimed and not yet finished."""
        flying: deque[Step] = deque()
        uploads: dict[StoredMatrix, int] = {}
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
                lost = flying[0].matrices[len(replies)]
                flying.clear()
                self._restore(lost, uploads.pop(lost), stream, tally)
                continue
            tally.lap("wait")
            flying.popleft().finish(replies, tally)
            mine.popleft()
            self._patience.progressed()
            with self._lock:
                self._restores = 0
                self._unfinished -= 1
                if not self._unfinished:
                    self._over.set()

    def _restore(self, lost: StoredMatrix, seen_uploads: int, stream: Stream, tally: Tally) -> None:
        if self._restores >= _MOST_RESTORES * self._workers:
            raise UnavailableError("the server keeps losing the matrix") from None
        _discard_replies(stream, tally)
        # Another worker may just have sent it, though behind a balancer perhaps to another replica.
        if lost.upload(stream, tally, seen_uploads=seen_uploads):
            self._patience.progressed()  # a large one can take longer than the timeout
            with self._lock:
                self._restores += 1
        tally.counts["retries"] += 1

    def _claim(self, mine: deque[int]) -> bool:
        with self._lock:
            if self._errors or not self._unclaimed:
                return False
            mine.append(self._unclaimed.popleft())
            return True


def _discard_replies(stream: Stream, tally: Tally) -> None:
    while stream.unanswered:
        with contextlib.suppress(MatrixMissing):
            stream.receive(tally)
