"""The child process of `veilmul.local()`: it prints how to reach it, and ends when stdin does."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from veilmul_server.identity.certificates import Authority
from veilmul_server.identity.tenants import Tenants
from veilmul_server.runtime import logs
from veilmul_server.server import Server
from veilmul_server.settings import ServerSettings


def serve(
    settings: dict[str, Any], other_tenants: Sequence[dict[str, Any]] = (), **parts: Any
) -> None:
    logs.configure("warning")
    authority, tenants = Authority(), Tenants.model_validate({"tenants": other_tenants})
    token = tenants.add_token("local", streams=1024)
    identity = authority.server(["127.0.0.1"])
    server = Server(
        ServerSettings(**{"listen": "127.0.0.1:0", **settings}),
        identity=identity,
        tenants=tenants,
        **parts,
    )
    announce_and_wait(server.address, authority.cert, token)


def announce_and_wait(address: str, ca: bytes, token: str) -> None:
    print(json.dumps({"address": address, "ca": ca.decode(), "token": token}), flush=True)
    sys.stdin.read()  # returns when the parent dies, however that happens
    os._exit(0)


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
