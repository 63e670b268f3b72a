"""The options that say how to reach a server, shared by all subcommands."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import veilmul
from veilmul.net.channel import Endpoint
from veilmul_common.cli.option_groups import option_group
from veilmul_common.errors import InputError

_LOCAL = "local"


@dataclass(frozen=True)
class Connection:
    """The options by which a command finds its server."""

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


@dataclass(frozen=True)
class DealerConnection(Connection):
    """A `Connection` with a dealer, for the commands that multiply a user's data."""

    dealer: Annotated[
        str | None,
        Option(
            envvar="VEILMUL_DEALER",
            help=f"HOST:PORT of a dealer; beside an embedded server, {_LOCAL}.",
        ),
    ] = None
    dealer_ca: Annotated[Path | None, Option(help="If it is not the server's.")] = None
    dealer_token: Annotated[
        str | None, Option(envvar="VEILMUL_DEALER_TOKEN", help="Safer given in the environment.")
    ] = None

    @property
    def files(self) -> list[Path]:
        return [*filter(None, (self.ca, self.cert, self.dealer_ca))]

    def open(self, **options: Any) -> veilmul.Client:
        if not self.dealer:
            return super().open(**options)
        if (self.dealer == _LOCAL) != (self.endpoint is None):
            raise InputError(
                f"--dealer {_LOCAL} goes with an embedded server, and an address with --server"
            )
        if self.endpoint is None:
            return super().open(dealer=True, **options)
        # Never the server's token: with it, the dealer could act as this tenant there.
        ca, token = self.dealer_ca or self.ca, self.dealer_token
        dealer = replace(self.endpoint, address=self.dealer, ca=ca, token=token)
        return super().open(dealer=dealer, **options)


with_connection = option_group("connection", Connection)
with_dealer_connection = option_group("connection", DealerConnection)
