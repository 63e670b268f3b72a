"""Who is calling."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

import grpc

from veilmul_common.errors import InputError
from veilmul_server.errors import Unauthenticated
from veilmul_server.identity.tenants import Tenant, Tenants, token_hash
from veilmul_server.runtime.logs import fields

_log = logging.getLogger(__name__)

_MISSING_SECONDS = 2.0  # an editor that saves by renaming leaves a moment with no file


class Access:
    """The rule that names each caller's tenant.

    A token names the tenant. Without tokens a client certificate does, or all are one.
    """

    def __init__(self, tenants: Path | Tenants | None) -> None:
        self._path = tenants if isinstance(tenants, Path) else None
        self._lock = threading.Lock()
        self._stamp = self._path and _stamp(self._path)
        self._last_seen = time.monotonic()
        self.is_current = True
        known = Tenants.read(tenants) if isinstance(tenants, Path) else tenants
        self._by_token = None if known is None else known.by_token()

    def refresh(self) -> None:
        """Follow the file. A damaged one changes nothing, and a deleted one admits nobody."""
        if self._path is None:
            return
        with self._lock:
            stamp, now = _stamp(self._path), time.monotonic()
            if stamp:
                self._last_seen = now
            elif now - self._last_seen < _MISSING_SECONDS:
                return
            # A read that failed is tried again: the server may only have been out of descriptors.
            if stamp == self._stamp and self.is_current:
                return
            changed, self._stamp = stamp != self._stamp, stamp
            try:
                self._by_token, self.is_current = Tenants.read(self._path).by_token(), True
                _log.info("tenants reloaded")
            except InputError as error:
                self._by_token, self.is_current = self._by_token if stamp else {}, False
                if changed:
                    _log.error("tenants not reloaded", extra=fields(reason=str(error)))

    def caller(self, context: grpc.ServicerContext) -> Callable[[], Tenant]:
        """Looks the tenant up anew each time, so that revoking a token also ends its streams."""
        if self._by_token is None:
            # All of a certificate's names: two certificates may have one of them in common.
            name = b",".join(sorted(context.peer_identities() or [b"local"]))
            tenant = Tenant.model_construct(name=name.decode(errors="backslashreplace"))
            return lambda: tenant
        header = str(dict(context.invocation_metadata()).get("authorization", ""))
        scheme, _, token = header.partition(" ")
        digest = token_hash(token)

        def look_up() -> Tenant:
            tenant = (self._by_token or {}).get(digest)
            if tenant is None or scheme.lower() != "bearer":
                raise Unauthenticated("the token is missing, wrong or revoked")
            return tenant

        return look_up


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size
