"""Opening the server's ports."""

import contextlib
import ssl
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from veilmul_common.errors import InputError
from veilmul_common.protocol.network import Address
from veilmul_server.identity.certificates import Identity
from veilmul_server.rpc.gate import PlainGate
from veilmul_server.settings import ServerSettings

OWN_PORT = ("grpc.so_reuseport", 0)  # or a second server binds the same port without complaint
_PLAIN_CALLS = 32


def tls_credentials(settings: ServerSettings, identity: Identity | None) -> grpc.ServerCredentials:
    # gRPC would report a bad file only as a port that it cannot bind, so ssl reads each first.
    context, roots = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), None
    try:
        if identity is None:
            if not (settings.tls_cert and settings.tls_key):
                raise InputError(
                    "TLS needs --tls-cert and --tls-key. `veilmul-server init` makes them; "
                    "--insecure serves without TLS, on loopback only."
                )
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
            identity = Identity(settings.tls_cert.read_bytes(), settings.tls_key.read_bytes())
        if settings.client_ca:
            context.load_verify_locations(settings.client_ca)
            roots = settings.client_ca.read_bytes()
    except OSError as error:
        raise InputError(
            "cannot use tls_cert, tls_key or client_ca. They must be readable PEM files, with a "
            f"key that is the certificate's and has no passphrase: {error}"
        ) from None
    return grpc.ssl_server_credentials([(identity.key, identity.cert)], roots, roots is not None)


def listen(
    server: grpc.Server,
    address: str,
    credentials: grpc.ServerCredentials | None,
    at_stop: contextlib.ExitStack,
) -> str:
    """Start `server`, and return its address with the port filled in."""
    try:
        if credentials:
            port = server.add_secure_port(address, credentials)
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise InputError(f"cannot listen on {address}: is the port in use?") from None
    server.start()
    at_stop.callback(lambda: server.stop(None).wait())
    return str(Address(Address.parse(address).host, port))


def serve_plain_health(servicer: Any, address: str, at_stop: contextlib.ExitStack) -> str:
    """Kubernetes' gRPC probe speaks no TLS."""
    # A call needs a thread before it can push an older one out, so some are spare.
    threads = ThreadPoolExecutor(2 * _PLAIN_CALLS, "veilmul-health")
    server = grpc.server(threads, interceptors=[PlainGate(_PLAIN_CALLS)], options=(OWN_PORT,))
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    reflection.enable_server_reflection([health.SERVICE_NAME], server)
    return listen(server, address, None, at_stop)


def serve_metrics(
    registry: prometheus_client.CollectorRegistry, address: str, at_stop: contextlib.ExitStack
) -> str:
    wanted = Address.parse(address)
    try:
        server, _ = prometheus_client.start_http_server(wanted.port, wanted.host, registry)
    except OSError as error:
        raise InputError(f"cannot listen on {address}: {error.strerror}") from None
    at_stop.callback(server.server_close)
    at_stop.callback(server.shutdown)
    return str(Address(wanted.host, server.server_port))
