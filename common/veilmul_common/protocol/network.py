"""Addresses, and the gRPC options that both ends must agree on."""

import ipaddress
import re
from dataclasses import dataclass

from veilmul_common.errors import InputError
from veilmul_common.protocol.params import MAX_PAYLOAD_BYTES

KEEPALIVE_MS = 20_000
DO_NOT_RETRY = ("grpc-retry-pushback-ms", "-1")  # trailing metadata, as gRPC defines it

GRPC_OPTIONS: tuple[tuple[str, int], ...] = (
    # Finite on both ends, since neither trusts the other.
    ("grpc.max_receive_message_length", MAX_PAYLOAD_BYTES + (1 << 16)),
    # Large frames and windows cut gRPC's CPU time per byte by about a third.
    ("grpc.http2.max_frame_size", (1 << 24) - 1),
    ("grpc.http2.lookahead_bytes", 1 << 23),
    ("grpc.http2.bdp_probe", 0),
    # Or each connection's read buffer keeps doubling, and soon no longer fits in the cache.
    # Leave its first size alone: the TLS handshake fails if a read brings over 17 KB, and a proxy
    # may send that much data right behind its last handshake message.
    ("grpc.experimental.tcp_max_read_buffer_size", 1 << 19),
    # Finds a peer that vanished without closing its socket.
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),  # or a server hangs up
)

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]+)):(?P<port>\d{1,5})", re.A)


@dataclass(frozen=True)
class Address:
    """A host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
        if match is None or int(match["port"]) > 65535:
            raise InputError(f"expected an address such as gpu.example.com:7443, got {text!r}")
        return cls((match["ipv6"] or match["name"]).lower(), int(match["port"]))

    @property
    def is_loopback(self) -> bool:
        """Decided from the text alone: what a name resolves to can change after the test."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
