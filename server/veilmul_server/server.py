"""Putting a server together, starting it and stopping it."""

import logging
import ssl
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import grpc
import prometheus_client
import psutil
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from veilmul_common import wire
from veilmul_common.errors import InputError
from veilmul_common.manifest import MODELS_SERVICE
from veilmul_common.network import GRPC_OPTIONS, KEEPALIVE_MS, Address
from veilmul_server.access import Access, RequireToken
from veilmul_server.calls import Calls
from veilmul_server.certificates import Identity
from veilmul_server.engine import Engine
from veilmul_server.engine.selftest import choose_device, choose_engine
from veilmul_server.hosting.catalog import Catalog
from veilmul_server.hosting.service import ModelService
from veilmul_server.logs import fields
from veilmul_server.metrics import Metrics
from veilmul_server.policy import FairPolicy
from veilmul_server.scheduler import Scheduler
from veilmul_server.service import Service
from veilmul_server.settings import Settings
from veilmul_server.store import Budgets, Store
from veilmul_server.tenants import Tenants

_log = logging.getLogger(__name__)

_SERVER_OPTIONS = (
    *GRPC_OPTIONS,
    ("grpc.so_reuseport", 0),  # or a second server binds the same port without complaint
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
)
_QUIET_SECONDS = 1.0  # a drain is over once no request has come for this long
_CHORE_SECONDS = 0.5


class Server:
    """Serving from the moment that it is made. The keywords replace what `settings` would give."""

    def __init__(
        self,
        settings: Settings,
        *,
        engine: Engine | None = None,
        identity: Identity | None = None,
        tenants: Tenants | None = None,
        policy: FairPolicy | None = None,
        interceptors: tuple[grpc.ServerInterceptor, ...] = (),
    ) -> None:
        credentials = None if settings.insecure else _credentials(settings, identity)
        wire.keep_freed_buffers()
        self._settings = settings
        self._access = Access(tenants or settings.tenants)
        self.engine = engine or choose_engine(settings.device)
        self.metrics = Metrics()
        self.store = Store(self.engine, _budgets(settings, self.engine))
        scheduler = Scheduler(policy or FairPolicy(), self.metrics, settings.queue_limit)
        deployment = settings.deployment or uuid.uuid4().hex
        calls = Calls(self._access, self.metrics, self.store)
        self._service = Service(self.engine, self.store, scheduler, calls, deployment)
        catalog = Catalog(settings.models, self.store)
        models = ModelService(catalog, scheduler, calls, str(choose_device(settings.device)))
        self._health = health.HealthServicer()
        self._health.set(wire.SERVICE, health_pb2.HealthCheckResponse.SERVING)
        self._grpc = grpc.server(
            ThreadPoolExecutor(settings.max_streams, "veilmul-call"),
            interceptors=[RequireToken(self._access, self.metrics), *interceptors],
            options=_SERVER_OPTIONS,
            maximum_concurrent_rpcs=settings.max_streams,
        )
        for name, service in ((wire.SERVICE, self._service), (MODELS_SERVICE, models)):
            handlers = grpc.method_handlers_generic_handler(name, service.handlers())
            self._grpc.add_generic_rpc_handlers([handlers])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        services = (wire.SERVICE, MODELS_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(services, self._grpc)
        self.address = _bind(self._grpc, settings.listen, credentials)
        self._plain_health = grpc.server(ThreadPoolExecutor(4), options=(("grpc.so_reuseport", 0),))
        self.health_address = self._serve_plain_health()
        self._metrics_server: Any = None
        self.metrics_address = self._serve_metrics()
        self._stopped = threading.Event()
        self._grpc.start()
        threading.Thread(target=self._do_chores, name="veilmul-chores", daemon=True).start()
        started = fields(
            address=self.address, device=self.engine.device_name, engine=self.engine.name,
            health=self.health_address, metrics=self.metrics_address,
        )  # fmt: skip
        _log.info("serving", extra=started)

    def drain(self) -> None:
        """Take no new calls, let running jobs finish, and stop."""
        _log.info("draining")
        self._health.enter_graceful_shutdown()
        self._service.draining = True
        ended = self._grpc.stop(self._settings.drain_seconds)
        # Clients keep idle streams open, so the end of the last call cannot be waited for.
        while self._service.idle_seconds < _QUIET_SECONDS and not ended.wait(0.05):
            pass
        self.stop()

    def stop(self) -> None:
        self._stopped.set()
        self._grpc.stop(None).wait()
        self._plain_health.stop(None).wait()
        if self._metrics_server:
            self._metrics_server.shutdown()
            self._metrics_server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _serve_plain_health(self) -> str | None:
        """Kubernetes' gRPC probe speaks no TLS."""
        if not self._settings.health_listen:
            return None
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._plain_health)
        address = _bind(self._plain_health, self._settings.health_listen, None)
        self._plain_health.start()
        return address

    def _serve_metrics(self) -> str | None:
        self.metrics.device_bytes.set(self.engine.memory)
        for tier in self.store.tier_bytes():
            self.metrics.stored_bytes.labels(tier).set_function(
                lambda tier=tier: self.store.tier_bytes()[tier]  # type: ignore[misc]
            )
        if not self._settings.metrics_listen:
            return None
        address = Address.parse(self._settings.metrics_listen)
        try:
            self._metrics_server, _ = prometheus_client.start_http_server(
                address.port, address.host, self.metrics.registry
            )
        except OSError as error:
            raise InputError(f"cannot listen on {address}: {error.strerror}") from None
        return str(Address(address.host, self._metrics_server.server_port))

    def _do_chores(self) -> None:
        while not self._stopped.wait(_CHORE_SECONDS):
            self._access.refresh()
            self.store.expire(self._settings.expire_seconds)


def _bind(server: grpc.Server, listen: str, credentials: grpc.ServerCredentials | None) -> str:
    try:
        if credentials:
            port = server.add_secure_port(listen, credentials)
        else:
            port = server.add_insecure_port(listen)
    except RuntimeError:
        raise InputError(f"cannot listen on {listen}: is the port in use?") from None
    return str(Address(Address.parse(listen).host, port))


def _credentials(settings: Settings, identity: Identity | None) -> grpc.ServerCredentials:
    try:
        if identity is None:
            if not (settings.tls_cert and settings.tls_key):
                raise InputError(
                    "TLS needs --tls-cert and --tls-key. `veilmul-server init` makes them; "
                    "--insecure serves without TLS, on loopback only."
                )
            # gRPC would report a bad pair only as a port that it cannot bind.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
            identity = Identity(settings.tls_cert.read_bytes(), settings.tls_key.read_bytes())
        roots = settings.client_ca.read_bytes() if settings.client_ca else None
    except OSError as error:
        raise InputError(f"cannot use the TLS certificate and key: {error}") from None
    return grpc.ssl_server_credentials([(identity.key, identity.cert)], roots, roots is not None)


def _budgets(settings: Settings, engine: Engine) -> Budgets:
    # The rest of the device is for products in progress, and on a CPU for the host tier too.
    device_share = 0.5 if engine.device_name == "CPU" else 0.8
    return Budgets(
        settings.device_memory or int(engine.memory * device_share),
        settings.host_memory or psutil.virtual_memory().total // 4,
        settings.disk_space,
        settings.spill_folder,
    )
