"""The client's side of a bare gRPC echo."""

import queue
from typing import Any, Self

from veilmul.bench.harness import Bench
from veilmul.support.stats import Stats


class Echo:
    """A connection to a server that only returns bytes: the floor for any call."""

    def __init__(self, bench: Bench) -> None:
        self._server = bench.start_server("veilmul_server.bench.echo")
        self._channel = self._server.endpoint.open()
        self._unary: Any = self._channel.unary_unary("/echo/Unary")
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        stream: Any = self._channel.stream_stream("/echo/Stream")
        self._replies = stream(iter(self._outbox.get, None))

    @staticmethod
    def message(up: int, down: int) -> bytes:
        return down.to_bytes(4, "little").ljust(up, b"\0")

    @classmethod
    def messages_like(cls, used: Stats, calls: int = 1) -> list[bytes]:
        """The traffic of one of `calls` equal calls."""
        message = cls.message(
            used.bytes_sent // used.messages, used.bytes_received // used.messages
        )
        return [message] * (used.messages // calls)

    def call(self, message: bytes) -> None:
        self._unary(message)

    def stream(self, messages: list[bytes]) -> None:
        """Send all on a stream that is open already, then take the replies."""
        for message in messages:
            self._outbox.put(message)
        for _ in messages:
            next(self._replies)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._outbox.put(None)
        self._channel.close()
        self._server.stop()
