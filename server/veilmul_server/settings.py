"""Settings, from flags, then VEILMUL_* variables, then a TOML file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    DirectoryPath,
    Field,
    FilePath,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from veilmul_common.errors import InputError
from veilmul_common.network import Address
from veilmul_server.tenants import Size, describe_errors

Listen = Annotated[str, AfterValidator(lambda text: str(Address.parse(text)))]

_PATHS = ("tls_cert", "tls_key", "client_ca", "tenants", "models", "spill_folder")


class Settings(BaseSettings):
    """docs/operations.md describes each."""

    model_config = SettingsConfigDict(env_prefix="VEILMUL_", extra="forbid", env_ignore_empty=True)

    listen: Listen = "127.0.0.1:7443"
    insecure: bool = False
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None
    client_ca: FilePath | None = None
    tenants: FilePath | None = None
    models: DirectoryPath | None = None
    health_listen: Listen | None = None
    metrics_listen: Listen | None = None
    deployment: str | None = None
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    device_memory: Size | None = None
    host_memory: Size | None = None
    disk_space: Size = 256 << 30
    spill_folder: DirectoryPath | None = None
    expire_seconds: PositiveFloat = 3600
    drain_seconds: PositiveFloat = 25
    max_streams: PositiveInt = 1024
    queue_limit: PositiveInt = 128
    log_level: Literal["debug", "info", "warning", "error"] = "info"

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
        return self


def load_settings(config: Path | None, flags: dict[str, Any]) -> Settings:
    from_file = _read_config(config) if config else {}
    from_variables = EnvSettingsSource(Settings)()
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings(**{**from_file, **from_variables, **given})
    except ValidationError as error:
        raise InputError(describe_errors(error)) from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"cannot read the config file {path}: {error}") from None
    # Paths are relative to the file, so that its folder can be moved or mounted anywhere.
    return values | {name: path.parent / str(values[name]) for name in _PATHS if name in values}
