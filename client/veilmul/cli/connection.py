"""The options that say how to reach a server, shared by all subcommands."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import veilmul
from veilmul.net.channel import Endpoint
from veilmul_common.errors import InputError


@dataclass(frozen=True)
class Connection:
    server: Annotated[
        str | None, Option(envvar="VEILMUL_SERVER", help="HOST:PORT of the server.")
    ] = None
    ca: Annotated[Path | None, Option(envvar="VEILMUL_CA", help="The certificates to trust.")] = (
        None
    )
    cert: Annotated[
        Path | None, Option(envvar="VEILMUL_CERT", help="A client certificate with its key.")
    ] = None
    token: Annotated[
        str | None, Option(envvar="VEILMUL_TOKEN", help="Safer given as VEILMUL_TOKEN.")
    ] = None
    insecure: Annotated[bool, Option("--insecure", help="No TLS. Loopback only.")] = False

    @property
    def endpoint(self) -> Endpoint | None:
        if self.server is None:
            return None
        return Endpoint(self.server, self.ca, self.cert, self.token, self.insecure)

    def open(self, **options: Any) -> veilmul.Client:
        """The named server, or else an embedded one."""
        if self.endpoint is None:
            return veilmul.local(**options)
        return veilmul.connect(**vars(self.endpoint), **options)

    def require_server(self) -> None:
        if self.server is None:
            raise InputError("name a server with --server or VEILMUL_SERVER")


def with_connection(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of `Connection` in place of a command's `connection` parameter."""
    fields = inspect.signature(Connection).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "connection"]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *fields.values())]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(connection=Connection(**{name: given.pop(name) for name in fields}), **given)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run
