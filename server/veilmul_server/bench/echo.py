"""A bare gRPC server with TLS, which only returns bytes: the floor for any call."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from veilmul_common.protocol import wire
from veilmul_common.protocol.network import GRPC_OPTIONS
from veilmul_server.embedded import announce_and_wait
from veilmul_server.identity.certificates import Authority


def answer(request: bytes, _: object) -> bytes:
    """As many bytes as the request's first four ask for."""
    return bytes(int.from_bytes(request[:4], "little"))


def answer_each(requests: Iterator[bytes], context: object) -> Iterator[bytes]:
    return (answer(request, context) for request in requests)


def main() -> None:
    wire.keep_freed_buffers()
    authority = Authority()
    identity = authority.server(["127.0.0.1"])
    server = grpc.server(ThreadPoolExecutor(8), options=GRPC_OPTIONS)
    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Unary": grpc.unary_unary_rpc_method_handler(answer),
        "Stream": grpc.stream_stream_rpc_method_handler(answer_each),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("echo", handlers)])
    credentials = grpc.ssl_server_credentials([(identity.key, identity.cert)])
    port = server.add_secure_port("127.0.0.1:0", credentials)
    server.start()
    announce_and_wait(f"127.0.0.1:{port}", authority.cert, "none")


if __name__ == "__main__":
    main()
