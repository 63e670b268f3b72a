"""A proxy on loopback in front of a real server. It records requests, and can falsify replies."""

import contextlib
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, NoReturn, Self

import grpc

from veilmul.net.channel import Endpoint
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.arrays import Bytes
from veilmul_common.protocol import wire
from veilmul_common.protocol.network import DO_NOT_RETRY, GRPC_OPTIONS


class Seen(NamedTuple):
    """One request that passed a tap."""

    request: pb.Request
    values: Bytes


class Tap:
    """A proxy in front of a server, which can record requests and falsify replies."""

    def __init__(self, upstream: Endpoint) -> None:
        self.seen: list[Seen] | None = None
        self.greetings: list[bytes] = []
        self.falsify: Callable[[Bytes], Bytes] | None = None
        """Given a product's reply, with a row of bytes for each row, it returns what to send."""
        self._channel, self._metadata = upstream.open(), upstream.metadata()
        self._server = grpc.server(ThreadPoolExecutor(32), options=GRPC_OPTIONS)
        handlers: dict[str, Any] = {
            "Describe": self._unary("Describe", self.greetings.append),
            "Release": self._unary("Release", lambda _: None),
            "Compute": grpc.stream_stream_rpc_method_handler(self._compute),
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(wire.SERVICE, handlers)]
        )
        port = self._server.add_insecure_port("127.0.0.1:0")
        # A token of its own, or any user of this machine could act as the upstream's tenant.
        self.endpoint = Endpoint(f"127.0.0.1:{port}", token=secrets.token_hex(), insecure=True)
        self._server.start()

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Seen]]:
        self.seen = seen = list[Seen]()
        try:
            yield seen
        finally:
            self.seen = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop(None).wait()
        self._channel.close()

    def _admit(self, context: grpc.ServicerContext) -> None:
        ((name, wanted),) = self.endpoint.metadata()
        given = str(dict(context.invocation_metadata()).get(name, ""))
        if not secrets.compare_digest(given.encode(), wanted.encode()):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "this proxy is for one audit only")

    def _unary(self, method: str, note: Callable[[bytes], None]) -> Any:
        stub: Any = self._channel.unary_unary(f"/{wire.SERVICE}/{method}")

        def forward(message: bytes, context: grpc.ServicerContext) -> bytes:
            self._admit(context)
            note(message)
            try:
                return stub(message, context.time_remaining(), self._metadata)
            except grpc.RpcError as error:
                _pass_on(error, context)

        return grpc.unary_unary_rpc_method_handler(forward)

    def _compute(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        self._admit(context)
        row_counts: deque[int] = deque()

        def watched() -> Iterator[bytes]:
            with contextlib.suppress(grpc.RpcError):  # the client left
                for message in messages:
                    values, request = wire.unframe(message, pb.Request)
                    row_counts.append(request.product.rows)
                    if (seen := self.seen) is not None:
                        seen.append(Seen(request, values))
                    yield message

        stub: Any = self._channel.stream_stream(f"/{wire.SERVICE}/Compute")
        try:
            for reply in stub(watched(), metadata=self._metadata):
                values, rows = wire.unframe(reply, pb.Reply)[0], row_counts.popleft()
                if (falsify := self.falsify) and rows and values.size:
                    reply = wire.frame(falsify(values.reshape(rows, -1).copy()).flatten())
                yield reply
        except grpc.RpcError as error:
            _pass_on(error, context)


def _pass_on(error: grpc.RpcError, context: grpc.ServicerContext) -> NoReturn:
    trailers: Any = error.trailing_metadata() or ()
    if DO_NOT_RETRY in trailers:
        context.set_trailing_metadata((DO_NOT_RETRY,))
    context.abort(error.code(), error.details() or "")
