"""The subcommands of `veilmul-server`. Torch is imported only by those that need it."""

import inspect
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from veilmul_common.cli.commands import new_app
from veilmul_common.errors import InputError
from veilmul_common.protocol.network import Address
from veilmul_common.sizes import size_text
from veilmul_server.cli.probe import require_serving
from veilmul_server.cli.publish import publish, root
from veilmul_server.cli.running import serve_until_signalled
from veilmul_server.cli.setup_files import CONFIG_NAME, create_deployment
from veilmul_server.cli.train import train
from veilmul_server.identity import tenants
from veilmul_server.settings import ServerSettings, load_settings

app = new_app("Serve exact integer products to Veilmul clients.")
tokens = new_app("Add, list and revoke tokens. A running server follows.", no_args_is_help=True)
app.add_typer(tokens, name="token")
app.command()(publish)
app.command()(root)
app.command()(train)

Config = Annotated[Path | None, Option(envvar="VEILMUL_CONFIG", help="A TOML file of settings.")]
TenantsFile = Annotated[Path | None, Option("--tenants", help="The file of tenants and tokens.")]


def serve(context: typer.Context, config: Config = None, **flags: Any) -> None:
    """Without a subcommand, serve. Each setting is also a VEILMUL_* variable and a config key."""
    if not context.invoked_subcommand:
        serve_until_signalled(load_settings(config, flags))
    elif any(
        source and source.name == "COMMANDLINE"
        for source in map(context.get_parameter_source, context.params)
    ):
        raise InputError(f"put the options after `{context.invoked_subcommand}`, not before it")


def _flag(name: str) -> inspect.Parameter:
    """A setting as an option. It stays text, so that flags, variables and files parse alike."""
    setting = ServerSettings.model_fields[name]
    kind = bool if setting.annotation is bool else str
    option = Option(f"--{name.replace('_', '-')}", help=setting.description)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )


*_own, _ = inspect.signature(serve).parameters.values()
serve.__signature__ = inspect.Signature([*_own, *map(_flag, ServerSettings.model_fields)])  # type: ignore[attr-defined]
app.callback(invoke_without_command=True)(serve)


@app.command()
def init(
    folder: Annotated[Path, Argument(help="Where to put the files.")] = Path("veilmul-config"),
    host: Annotated[list[str] | None, Option(help="A name that clients dial. Repeatable.")] = None,
    port: Annotated[int, Option(min=1, max=65535)] = 7443,
    tenant: Annotated[str, Option(help="The first tenant's name.")] = "default",
    client_cert: Annotated[bool, Option("--client-cert", help="Also require one.")] = False,
) -> None:
    """Make certificates, a token and a config file."""
    hosts = [name.lower() for name in host or ["localhost"]]
    token = create_deployment(folder, hosts, port, tenant, client_cert=client_cert)
    cert = f", cert={str(folder / 'client.pem')!r}" if client_cert else ""
    address, ca = str(Address(hosts[0], port)), str(folder / "ca.pem")
    print(f"Start the server:\n  veilmul-server --config {shlex.quote(str(folder / CONFIG_NAME))}")
    print("Connect (the token is shown only now):")
    print(f"  veilmul.connect({address!r}, ca={ca!r}{cert}, token={token!r})")


@app.command()
def health(
    address: Annotated[
        str, Argument(envvar="VEILMUL_HEALTH_LISTEN", help="The plain health port.")
    ],
) -> None:
    """Exit with 0 if the server on this machine is serving. For a container's health check."""
    require_serving(Address.parse(address))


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
