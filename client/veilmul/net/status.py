"""Asking a server about itself."""

import re
from dataclasses import dataclass

from veilmul.net.channel import Busy, Interrupted
from veilmul.net.link import Link, well_formed
from veilmul.net.retries import call
from veilmul.support.stats import Meter
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.errors import UnavailableError
from veilmul_common.protocol.params import PROTOCOL_VERSION
from veilmul_common.protocol.wire import SERVICE
from veilmul_common.text import server_text


@dataclass(frozen=True)
class ServerStatus:
    """What a server says of itself. Nothing checks it."""

    version: str
    device: str
    engine: str
    deployment: str
    queued: int
    busy: float
    """The share of the last ten seconds that the device worked."""
    stored_bytes: int
    stored_limit: int


def describe(link: Link, hello: pb.DescribeRequest) -> ServerStatus:
    try:
        # A wrong address should fail at once, so only a full server is waited for.
        reply = call(link, f"{SERVICE}/Describe", hello, Meter(), retrying=Busy)
        with well_formed():
            info = pb.ServerInfo.FromString(reply)
    except Interrupted as error:
        advice = ""
        if re.search("handshake|ssl", str(error), re.I):
            advice = " Check ca= and cert=; a server without TLS needs insecure=True."
        raise UnavailableError(f"cannot connect to {error}.{advice}") from None
    if info.protocol != PROTOCOL_VERSION:
        older = "the server" if info.protocol < PROTOCOL_VERSION else "this client"
        raise UnavailableError(
            f"{link.endpoint.address} runs Veilmul {server_text(info.version)} with protocol "
            f"{info.protocol}, and this client needs protocol {PROTOCOL_VERSION}. Upgrade {older}."
        )
    return ServerStatus(
        version=server_text(info.version),
        device=server_text(info.device),
        engine=server_text(info.engine),
        deployment=server_text(info.deployment),
        queued=info.queued,
        busy=info.busy,
        stored_bytes=info.stored_bytes,
        stored_limit=info.stored_limit,
    )
