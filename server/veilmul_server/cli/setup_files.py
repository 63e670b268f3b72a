"""The files that a new deployment needs."""

import uuid
from collections.abc import Sequence
from pathlib import Path

from veilmul_common.errors import InputError
from veilmul_common.protocol.network import Address
from veilmul_server.identity.certificates import Authority
from veilmul_server.identity.tenants import Tenants

CONFIG_NAME = "server.toml"


def create_deployment(
    folder: Path, hosts: Sequence[str], port: int, tenant: str, *, client_cert: bool
) -> str:
    """Write certificates, a tenants file and a config file, and return the first token."""
    authority, tenants = Authority(), Tenants()
    token = tenants.add_token(tenant)
    server = authority.server([*hosts, "localhost", "127.0.0.1"])
    on_loopback = all(Address(host, port).is_loopback for host in hosts)
    everywhere = "::" if any(":" in host for host in hosts) else "0.0.0.0"
    loopback = "127.0.0.1" if hosts[0] == "localhost" else hosts[0]
    config = {
        "listen": str(Address(loopback if on_loopback else everywhere, port)),
        "tls_cert": "server.pem",
        "tls_key": "server.key",
        "tenants": "tenants.json",
        "deployment": uuid.uuid4().hex,
    }
    public = {"ca.pem": authority.cert, "server.pem": server.cert}
    private = {"server.key": server.key, "tenants.json": tenants.model_dump_json(indent=2).encode()}
    if client_cert:
        config["client_ca"] = "ca.pem"
        private["client.pem"] = b"".join(authority.client(tenant))
    public[CONFIG_NAME] = "".join(
        f'{name} = "{value}"\n' for name, value in config.items()
    ).encode()

    if present := [name for name in public | private if (folder / name).exists()]:
        raise InputError(f"{folder} already has {', '.join(present)}; choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in (public | private).items():
        (folder / name).touch(0o600 if name in private else 0o644, exist_ok=False)
        (folder / name).write_bytes(content)
    return token
