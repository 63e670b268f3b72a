"""The subcommands of `veilmul-server`. Torch is imported only by those that need it."""

import shlex
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from veilmul_common.commands import new_app
from veilmul_common.errors import InputError
from veilmul_common.network import Address
from veilmul_common.sizes import size_text
from veilmul_server import logs, tenants
from veilmul_server.hosting.command import add_model_commands
from veilmul_server.settings import load_settings
from veilmul_server.setup_files import CONFIG_NAME, create_deployment

app = new_app("Serve exact integer products to Veilmul clients.")
tokens = new_app("Add, list and revoke tokens. A running server follows.", no_args_is_help=True)
app.add_typer(tokens, name="token")
add_model_commands(app)

Config = Annotated[Path | None, Option(envvar="VEILMUL_CONFIG", help="A TOML file of settings.")]
TenantsFile = Annotated[Path | None, Option("--tenants", help="The file of tenants and tokens.")]


@app.callback(invoke_without_command=True)
def serve(
    context: typer.Context,
    config: Config = None,
    listen: Annotated[str | None, Option(help="HOST:PORT; 127.0.0.1:7443 if not set.")] = None,
    insecure: Annotated[bool, Option("--insecure", help="No TLS. Loopback only.")] = False,
    tls_cert: Annotated[Path | None, Option(help="The server's certificate chain.")] = None,
    tls_key: Annotated[Path | None, Option(help="Its private key.")] = None,
    client_ca: Annotated[Path | None, Option(help="Require certificates signed by this.")] = None,
    tenants: TenantsFile = None,
    models: Annotated[Path | None, Option(help="A folder of model bundles to host.")] = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.")] = None,
    device_memory: Annotated[str | None, Option(help="For matrices, such as 60GiB.")] = None,
    health_listen: Annotated[str | None, Option(help="HOST:PORT for plain gRPC health.")] = None,
    metrics_listen: Annotated[str | None, Option(help="HOST:PORT for Prometheus.")] = None,
) -> None:
    """Without a subcommand, serve. Each setting is also a VEILMUL_* variable and a config key."""
    if context.invoked_subcommand:
        return
    flags = {**context.params, "config": None, "insecure": insecure or None}
    settings = load_settings(config, flags)
    logs.configure(settings.log_level)
    from veilmul_server.server import Server

    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    server = Server(settings)
    while not stopping.wait(0.2):  # a signal may land on another thread and not wake this one
        pass
    server.drain()


@app.command()
def init(
    folder: Annotated[Path, Argument(help="Where to put the files.")] = Path("veilmul-config"),
    host: Annotated[list[str] | None, Option(help="A name that clients dial. Repeatable.")] = None,
    port: Annotated[int, Option(min=1, max=65535)] = 7443,
    tenant: Annotated[str, Option(help="The first tenant's name.")] = "default",
    client_cert: Annotated[bool, Option("--client-cert", help="Also require one.")] = False,
) -> None:
    """Make certificates, a token and a config file."""
    hosts = host or ["localhost"]
    token = create_deployment(folder, hosts, port, tenant, client_cert=client_cert)
    cert = f", cert={str(folder / 'client.pem')!r}" if client_cert else ""
    address, ca = str(Address(hosts[0], port)), str(folder / "ca.pem")
    print(f"Start the server:\n  veilmul-server --config {shlex.quote(str(folder / CONFIG_NAME))}")
    print("Connect (the token is shown only now):")
    print(f"  veilmul.connect({address!r}, ca={ca!r}{cert}, token={token!r})")


@tokens.command("add")
def add_token(
    tenant: Annotated[str, Argument(help="A new or known tenant.")],
    config: Config = None,
    file: TenantsFile = None,
    priority: Annotated[str | None, Option(help="Its highest: urgent, normal or batch.")] = None,
    stored_bytes: Annotated[str | None, Option(help="Its quota, such as 64GiB.")] = None,
    streams: Annotated[int | None, Option(help="How many it may have open.")] = None,
) -> None:
    """Print a new token. Only its hash is kept."""
    allowance = {"priority": priority, "stored_bytes": stored_bytes, "streams": streams}
    with tenants.editing(_tenants_file(config, file)) as known:
        token = known.add_token(tenant, **{k: v for k, v in allowance.items() if v is not None})
    print(token)


@tokens.command("list")
def list_tokens(config: Config = None, file: TenantsFile = None) -> None:
    """Show each token's id, tenant and allowance."""
    for tenant in tenants.Tenants.read(_tenants_file(config, file)).tenants:
        allowance = f"{tenant.priority}, {size_text(tenant.stored_bytes)}, {tenant.streams} streams"
        for digest in tenant.token_hashes:
            print(f"{tenants.token_id(digest)}  {tenant.name}  ({allowance})")


@tokens.command("revoke")
def revoke_token(token_id: str, config: Config = None, file: TenantsFile = None) -> None:
    """Revoke a token, and end its open streams."""
    with tenants.editing(_tenants_file(config, file)) as known:
        tenant = known.revoke(token_id)
    print(f"Revoked a token of {tenant.name}.")


def _tenants_file(config: Path | None, file: Path | None) -> Path:
    path = file or load_settings(config, {}).tenants
    if path is None:
        raise InputError("name the tenants file with --config or --tenants")
    return path
