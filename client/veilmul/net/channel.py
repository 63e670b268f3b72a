"""Opening a gRPC channel, and turning its failures into Veilmul's errors."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from veilmul.net.forks import claim_grpc
from veilmul.support.arguments import require_flag
from veilmul_common.errors import InputError, UnavailableError, VeilmulError
from veilmul_common.protocol.network import DO_NOT_RETRY, GRPC_OPTIONS, Address
from veilmul_common.text import server_text

Pem = str | os.PathLike[str] | bytes
"""A PEM file's path, or its contents as bytes."""

_CLIENT_OPTIONS = (
    ("grpc.enable_retries", 0),  # Veilmul retries by itself, and gRPC's buffering costs time
    ("grpc.use_local_subchannel_pool", 1),  # or a new client inherits an old one's back-off
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)
_PASSING = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,  # what a proxy makes of a stream that broke behind it
    grpc.StatusCode.UNKNOWN,  # "Stream removed": the connection closed under it
    grpc.StatusCode.ABORTED,
)
_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.OUT_OF_RANGE)


class Interrupted(UnavailableError):
    """A failure that may pass, so that the work is worth trying again."""

    waited = 0.0
    """Seconds spent on the reply that never came."""


class Busy(Interrupted):
    """The failure of a server that is there, but full."""


@dataclass(frozen=True)
class Endpoint:
    """A server's address and what it takes to get in."""

    address: str
    ca: Pem | None = None
    cert: Pem | tuple[Pem, Pem] | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    insecure: bool = False

    def open(self) -> grpc.Channel:
        require_flag("insecure", self.insecure)
        address = Address.parse(self.address)
        claim_grpc()
        options = [*GRPC_OPTIONS, *_CLIENT_OPTIONS]
        if address.is_loopback:
            options.append(("grpc.enable_http_proxy", 0))  # http_proxy captures even 127.0.0.1
        target = f"dns:///{address}"  # or a host named "unix" would pick another transport
        if not self.insecure:
            return grpc.secure_channel(target, self._credentials(), options)
        if not address.is_loopback:
            raise InputError(f"insecure=True works only on loopback, and {address} is not")
        if self.ca is not None or self.cert is not None:
            raise InputError("insecure=True turns TLS off, so it cannot go with ca= or cert=")
        return grpc.insecure_channel(target, options)

    def metadata(self) -> tuple[tuple[str, str], ...]:
        if self.token is None:
            return ()
        if not isinstance(self.token, str) or not re.fullmatch(r"[!-~]+", self.token.strip()):
            raise InputError("token= must be text of server_text ASCII characters, without spaces")
        return (("authorization", f"Bearer {self.token.strip()}"),)

    def translate(self, error: grpc.RpcError) -> VeilmulError:
        details = server_text(error.details() or "")
        if error.code() in _REFUSALS:
            return InputError(f"{self.address} refused the request: {details}")
        trailers: Any = error.trailing_metadata() or ()
        final = DO_NOT_RETRY in trailers
        kind = Interrupted if error.code() in _PASSING and not final else UnavailableError
        if kind is Interrupted and error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            kind = Busy
        return kind(f"{self.address}: {details} ({error.code().name})")

    def _credentials(self) -> grpc.ChannelCredentials:
        roots = None if self.ca is None else _read_pem(self.ca, "ca", b"CERTIFICATE")
        if self.cert is None:
            return grpc.ssl_channel_credentials(roots)
        chain, key = self.cert if isinstance(self.cert, tuple) else (self.cert, self.cert)
        return grpc.ssl_channel_credentials(
            roots, _read_pem(key, "cert", b"PRIVATE KEY"), _read_pem(chain, "cert", b"CERTIFICATE")
        )


def _read_pem(source: Pem, name: str, label: bytes) -> bytes:
    try:
        pem = source if isinstance(source, bytes) else Path(source).read_bytes()
    except (OSError, TypeError) as error:
        reason = getattr(error, "strerror", "not a path")
        raise InputError(f"{name}= must be a PEM file's path, or its bytes: {reason}") from None
    if label + b"-----" not in pem:
        raise InputError(f"{name}= holds no {label.decode().lower()} in PEM form")
    return pem
