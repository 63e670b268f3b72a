"""Who is calling."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from veilmul_common.errors import InputError
from veilmul_server.errors import Unauthenticated
from veilmul_server.metrics import Metrics
from veilmul_server.tenants import Tenant, Tenants, token_hash

_log = logging.getLogger(__name__)

_HEALTH = "/grpc.health.v1.Health/"
_REFUSED = "the token is missing, wrong or revoked"


class Access:
    """A token names the tenant. Without tokens a client certificate does, or all are one."""

    def __init__(self, tenants: Path | Tenants | None) -> None:
        self._path = tenants if isinstance(tenants, Path) else None
        self._by_token: dict[str, Tenant] | None = None
        self._stamp = self._file_stamp()
        if tenants is not None:
            self._adopt(Tenants.read(tenants) if isinstance(tenants, Path) else tenants)

    def refresh(self) -> None:
        """Follow the file. While it is unreadable the last good tokens stay in force."""
        stamp = self._file_stamp()
        if self._path and stamp != self._stamp:
            self._stamp = stamp
            try:
                self._adopt(Tenants.read(self._path))
                _log.info("tenants reloaded")
            except InputError as error:
                _log.error("tenants not reloaded: %s", error)

    def admits(self, metadata: Any) -> bool:
        self.refresh()  # a new token works at once
        return self._by_token is None or _presented_hash(metadata) in self._by_token

    def caller(self, context: grpc.ServicerContext) -> Callable[[], Tenant]:
        """Looks the tenant up anew each time, so that revoking a token also ends its streams."""
        if self._by_token is None:
            name = "local"
            if identities := context.peer_identities():
                name = min(identities).decode(errors="replace")
            tenant = Tenant.model_construct(name=name)
            return lambda: tenant
        digest = _presented_hash(context.invocation_metadata())

        def look_up() -> Tenant:
            if tenant := (self._by_token or {}).get(digest):
                return tenant
            raise Unauthenticated(_REFUSED)

        return look_up

    def _adopt(self, tenants: Tenants) -> None:
        self._by_token = {
            digest: tenant for tenant in tenants.tenants for digest in tenant.token_hashes
        }

    def _file_stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat() if self._path else None
        except OSError:
            return None
        return status and (status.st_ino, status.st_mtime_ns, status.st_size)


class RequireToken(grpc.ServerInterceptor):
    """Guards every service but health, before any message is read."""

    def __init__(self, access: Access, metrics: Metrics) -> None:
        self._access = access
        self._metrics = metrics

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        details = handler_call_details
        if details.method.startswith(_HEALTH) or self._access.admits(details.invocation_metadata):
            return continuation(details)
        self._metrics.requests.labels("any", Unauthenticated.code.name).inc()
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(Unauthenticated.code, _REFUSED)
        )


def _presented_hash(metadata: Any) -> str:
    scheme, _, token = dict(metadata).get("authorization", "").partition(" ")
    return token_hash(token) if scheme.lower() == "bearer" else ""
