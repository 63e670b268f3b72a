"""The link to one server: its calls, and a pool of streams that a watchdog keeps from hanging."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from veilmul.net.channel import Endpoint, Interrupted
from veilmul.support.stats import Tally
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.arrays import Bytes
from veilmul_common.errors import IntegrityError, UnavailableError, VeilmulError
from veilmul_common.protocol import wire

_IDLE_SECONDS = 10  # an open stream holds a thread on the server

_Reply = TypeVar("_Reply", bound=Message)


class MatrixMissing(Exception):
    """A server's answer that it does not have the matrix that a product named."""


def parse(message: bytes, kind: type[_Reply]) -> tuple[Bytes, _Reply]:
    """A reply that has a `values` field."""
    with well_formed():
        return wire.unframe(message, kind)


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    try:
        yield
    except DecodeError:
        raise IntegrityError("a reply is not a well-formed message") from None


class Stream:
    """One bidirectional stream, used by one thread at a time. Reusing it halves a call's delay."""

    def __init__(self, link: "Link") -> None:
        self.link = link
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies = link.compute(iter(self._outbox.get, None), metadata=link.metadata)
        self.unanswered = 0
        self.reusable = True
        self.deadline = math.inf
        self.patience = link.timeout  # seconds for the next reply

    @property
    def ended(self) -> bool:
        return self._replies.done()

    def send(self, message: bytes, tally: Tally) -> None:
        self.unanswered += 1
        tally.counts["messages"] += 1
        tally.counts["bytes_sent"] += len(message)
        self._outbox.put(message)

    def receive(self, tally: Tally, *, may_be_empty: bool = False) -> Bytes:
        """The next reply's values. Only the receipt for a part of an upload `may_be_empty`."""
        self.deadline = deadline = time.monotonic() + self.patience
        try:
            message = next(self._replies)
            if not (message or may_be_empty):
                # gRPC may make up an empty message as a call fails, and an outage is not a lie.
                next(self._replies)
                raise IntegrityError("a reply is empty")
        except StopIteration:
            raise IntegrityError("the server ended the stream with replies outstanding") from None
        except grpc.RpcError as error:
            if time.monotonic() >= deadline:
                raise self.link.timed_out() from None
            raise self.link.failure(error, since=deadline - self.patience) from None
        finally:
            self.deadline = math.inf
        self.unanswered -= 1
        self.patience = self.link.timeout
        tally.counts["bytes_received"] += len(message)
        values, reply = parse(message, pb.Reply)
        if reply.draining:
            self.reusable = False
        if reply.missing:
            raise MatrixMissing
        return values

    def close(self) -> None:
        self.reusable = False
        self._replies.cancel()
        self._outbox.put(None)


class Link:
    """The connection to one server, with a pool of open streams."""

    def __init__(
        self,
        endpoint: Endpoint,
        timeout: float,
        on_failed_check: Callable[[IntegrityError], None] = lambda _: None,
    ) -> None:
        self.endpoint = endpoint
        self.on_failed_check = on_failed_check
        self.timeout = timeout
        self.metadata = endpoint.metadata()
        self._channel = endpoint.open()
        wire.keep_freed_buffers()
        self.compute: Any = self._channel.stream_stream(f"/{wire.SERVICE}/Compute")
        self._lock = threading.Lock()
        self._idle: list[Stream] = []
        self._streams: set[Stream] = set()
        self.closed = threading.Event()
        threading.Thread(target=self._watch, name="veilmul-watchdog", daemon=True).start()

    def call(self, method: str, request: Message, timeout: float | None = None) -> bytes:
        """One try at a unary method, which is named as "service/method"."""
        start = time.monotonic()
        try:
            stub: Any = self._channel.unary_unary(f"/{method}")
            return stub(request.SerializeToString(), timeout or self.timeout, self.metadata)
        except grpc.RpcError as error:
            raise self.failure(error, since=start) from None
        except ValueError:  # gRPC's word for a channel that another thread has just closed
            raise Interrupted("the client is closed") from None

    @contextlib.contextmanager
    def stream(self, patience: float | None = None) -> Iterator[Stream]:
        """`patience` is the time for its first reply, if less than the whole timeout is left."""
        with self._lock:
            if self.closed.is_set():
                raise Interrupted("the client is closed")
            while self._idle and self._idle[-1].ended:  # each would cost a retry and its pause
                self._drop(self._idle[-1])
            stream = self._idle.pop() if self._idle else Stream(self)
            stream.deadline, stream.patience = math.inf, patience or self.timeout
            self._streams.add(stream)
        try:
            yield stream
        finally:
            with self._lock:
                if stream.unanswered or not stream.reusable:
                    self._drop(stream)
                else:
                    stream.deadline = time.monotonic() + _IDLE_SECONDS
                    self._idle.append(stream)

    def failure(self, error: grpc.RpcError, *, since: float) -> VeilmulError:
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return self.timed_out()
        failure = self.endpoint.translate(error)
        if isinstance(failure, Interrupted):
            failure.waited = time.monotonic() - since
        return failure

    def timed_out(self) -> UnavailableError:
        return UnavailableError(
            f"{self.endpoint.address} made no progress for {self.timeout:g} s (see timeout=)"
        )

    def halt(self) -> None:
        """End all streams and retries, and allow no more. Only `call` still works."""
        with self._lock:
            self.closed.set()
            for stream in list(self._streams):
                self._drop(stream)

    def close(self) -> None:
        self.halt()
        self._channel.close()

    def _drop(self, stream: Stream) -> None:
        stream.close()
        self._streams.discard(stream)
        if stream in self._idle:
            self._idle.remove(stream)

    def _watch(self) -> None:
        # A gRPC deadline would cover a stream's whole life; this one covers each reply.
        while not self.closed.wait(min(1.0, self.timeout / 8)):
            with self._lock:
                for stream in [s for s in self._streams if s.deadline <= time.monotonic()]:
                    self._drop(stream)
