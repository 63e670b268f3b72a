"""`veilmul status`."""

import dataclasses
import json
from typing import Annotated

from typer import Option

from veilmul.cli.connection import Connection, with_connection
from veilmul_common.sizes import size_text


@with_connection
def status(
    connection: Connection,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a server's version, device and load."""
    connection.require_server()
    with connection.open(timeout=10) as client:
        server = client.status()
    if as_json:
        print(json.dumps(dataclasses.asdict(server), indent=2))
        return
    print(f"server   {client.address}, Veilmul {server.version}")
    print(f"device   {server.device}, {server.engine} engine")
    print(f"load     {server.busy:.0%} busy, {server.queued} waiting")
    print(f"stored   {size_text(server.stored_bytes)} of {size_text(server.stored_limit)}")
