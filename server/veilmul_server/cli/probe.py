"""Asking a server's plain health port whether it serves."""

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from veilmul_common.errors import UnavailableError
from veilmul_common.protocol.network import Address

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_TIMEOUT_SECONDS = 5


def require_serving(listening: Address) -> None:
    address = Address(_LOOPBACK_FOR.get(listening.host, listening.host), listening.port)
    with grpc.insecure_channel(f"dns:///{address}", [("grpc.enable_http_proxy", 0)]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        try:
            status = check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_SECONDS).status
        except grpc.RpcError as error:
            raise UnavailableError(f"{address} does not answer ({error.code().name})") from None
    if status != health_pb2.HealthCheckResponse.SERVING:
        raise UnavailableError(f"{address} is not serving")
