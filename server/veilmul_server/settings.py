"""Settings, from flags, then VEILMUL_* variables, then a TOML file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    DirectoryPath,
    Field,
    FilePath,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from veilmul_common.errors import InputError
from veilmul_common.protocol.network import Address
from veilmul_server.identity.tenants import Size, describe_errors

Listen = Annotated[str, AfterValidator(lambda text: str(Address.parse(text)))]

Seconds = Annotated[float, Field(gt=0, le=1e9)]

_PATHS = ("tls_cert", "tls_key", "client_ca", "tenants", "models", "spill_folder")


class ServerSettings(BaseSettings):
    """A server's settings. Each is also a flag, whose help is the text below it."""

    model_config = SettingsConfigDict(
        env_prefix="VEILMUL_", extra="forbid", env_ignore_empty=True, use_attribute_docstrings=True
    )

    listen: Listen = "127.0.0.1:7443"
    """HOST:PORT for clients; 127.0.0.1:7443 if not set."""
    insecure: bool = False
    """No TLS. Loopback only."""
    tls_cert: FilePath | None = None
    """The server's certificate chain."""
    tls_key: FilePath | None = None
    """Its private key."""
    client_ca: FilePath | None = None
    """Require client certificates signed by this."""
    tenants: FilePath | None = None
    """The file of tenants and tokens."""
    models: DirectoryPath | None = None
    """A folder of model bundles to host."""
    health_listen: Listen | None = None
    """HOST:PORT for gRPC health without TLS."""
    metrics_listen: Listen | None = None
    """HOST:PORT for Prometheus."""
    deployment: str | None = None
    """An id that replicas share, and a dealer must not."""
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:(0|[1-9]\d?))?)$")
    """auto, cpu, cuda or cuda:N."""
    ray: Listen | None = None
    """HOST:PORT of a Ray cluster to shard matrices over."""
    device_memory: Size | None = None
    """For matrices on the device, such as 60GiB."""
    host_memory: Size | None = None
    """For uploads in host memory."""
    disk_space: Size = 256 << 30
    """For uploads that host memory has no room for."""
    spill_folder: DirectoryPath | None = None
    """Where those go."""
    expire_seconds: Seconds = 3600
    """An upload unused for this long is dropped."""
    idle_seconds: Seconds = 300
    """A call whose client is silent for this long is ended."""
    drain_seconds: Seconds = 25
    """How long running jobs get after SIGTERM."""
    max_streams: PositiveInt = 1024
    """Open calls, of all tenants together."""
    queue_limit: PositiveInt = 128
    """Waiting chunks, for each tenant and priority."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """debug, info, warning or error."""

    @model_validator(mode="after")
    def _refuse_unsafe(self) -> Self:
        on_loopback = Address.parse(self.listen).is_loopback
        if self.insecure and not on_loopback:
            raise ValueError(f"--insecure works only on loopback, and {self.listen} is not")
        if self.insecure and (self.tls_cert or self.tls_key or self.client_ca):
            raise ValueError("--insecure turns TLS off, so it cannot go with certificates")
        if not on_loopback and not (self.tenants or self.client_ca):
            raise ValueError(
                "off loopback the server needs --tenants or --client-ca; "
                "`veilmul-server init` makes all that it needs"
            )
        if self.ray and ":" in self.device:
            raise ValueError("Ray gives each worker its GPU, so --device cannot name one")
        return self


def load_settings(config: Path | None, flags: dict[str, Any]) -> ServerSettings:
    from_file = _read_config(config) if config else {}
    from_variables = EnvSettingsSource(ServerSettings)()
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return ServerSettings(**{**from_file, **from_variables, **given})
    except ValidationError as error:
        raise InputError(describe_errors(error)) from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"cannot read the config file {path}: {error}") from None
    if unknown := values.keys() - ServerSettings.model_fields.keys():
        raise InputError(f"{path}: {min(unknown)!r} is not a setting")
    # Paths are relative to the file, so that its folder can be moved or mounted anywhere.
    return values | {name: path.parent / str(values[name]) for name in _PATHS if name in values}
