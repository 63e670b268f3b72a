"""Putting a server together, starting it and stopping it."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import grpc
import psutil
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from veilmul_common.extras import require_extra
from veilmul_common.models.manifest import MODELS_SERVICE
from veilmul_common.protocol import wire
from veilmul_common.protocol.network import GRPC_OPTIONS
from veilmul_server.engine import Engine
from veilmul_server.engine.selftest import choose_device, choose_engine
from veilmul_server.hosting.catalog import Catalog
from veilmul_server.hosting.service import ModelService
from veilmul_server.identity.access import Access
from veilmul_server.identity.certificates import Identity
from veilmul_server.identity.tenants import Tenants
from veilmul_server.rpc import listeners
from veilmul_server.rpc.calls import Calls
from veilmul_server.rpc.gate import Gate
from veilmul_server.rpc.health import Health
from veilmul_server.rpc.service import Service
from veilmul_server.runtime.heaps import share_heaps
from veilmul_server.runtime.logs import fields
from veilmul_server.runtime.metrics import Metrics
from veilmul_server.scheduling.policy import FairPolicy
from veilmul_server.scheduling.scheduler import Scheduler
from veilmul_server.settings import ServerSettings
from veilmul_server.storage.store import Store
from veilmul_server.storage.tiers import Budgets

_log = logging.getLogger(__name__)

_SERVER_OPTIONS = (*GRPC_OPTIONS, listeners.OWN_PORT)
_QUIET_SECONDS = 2.0  # a stream that is silent for so long as a drain begins is taken to be idle
_CHORE_SECONDS = 0.5
_CATALOG_SECONDS = 5.0


class Server:
    """A running server.

    Serving from the moment that it is made. The keywords replace what `settings` would give.
    """

    def __init__(
        self,
        settings: ServerSettings,
        *,
        engine: Engine | None = None,
        identity: Identity | None = None,
        tenants: Tenants | None = None,
        policy: FairPolicy | None = None,
        interceptors: tuple[grpc.ServerInterceptor, ...] = (),
    ) -> None:
        credentials = None if settings.insecure else listeners.tls_credentials(settings, identity)
        share_heaps()
        self._settings = settings
        self._access = Access(tenants or settings.tenants)
        self.engine = engine or _engine(settings)
        self.store = Store(self.engine, _budgets(settings, self.engine))
        self.metrics = self._gauged_metrics()
        scheduler = Scheduler(policy or FairPolicy(), self.metrics, settings.queue_limit)
        self._health = Health(self.engine, scheduler)
        calls = Calls(self._access, self.metrics, self.store.device, self._health)
        self._gate = Gate(calls)
        deployment = settings.deployment or uuid.uuid4().hex
        self._service = Service(self.engine, self.store, scheduler, calls, deployment)
        catalog = Catalog(settings.models, self.store)
        own_device = "cpu" if settings.ray else str(choose_device(settings.device))
        self._grpc = self._grpc_server(
            ModelService(catalog, scheduler, calls, own_device), interceptors
        )
        with contextlib.ExitStack() as at_stop:  # if one port is taken, the others are let go
            self.address = listeners.listen(self._grpc, settings.listen, credentials, at_stop)
            self.metrics_address = settings.metrics_listen and listeners.serve_metrics(
                self.metrics.registry, settings.metrics_listen, at_stop
            )
            self.health_address = settings.health_listen and listeners.serve_plain_health(
                self._health.servicer, settings.health_listen, at_stop
            )
            at_stop.callback(_repeat(self._tidy, _CHORE_SECONDS).set)
            # Each by itself: reading a large bundle takes long, and so can a turn on the device.
            at_stop.callback(_repeat(catalog.refresh, _CATALOG_SECONDS).set)
            at_stop.callback(_repeat(self._health.settle_doubt, _CHORE_SECONDS).set)
            self._at_stop = at_stop.pop_all()

    def announce(self) -> None:
        started = fields(
            address=self.address, device=self.engine.device_name, engine=self.engine.name,
            health=self.health_address, metrics=self.metrics_address,
        )  # fmt: skip
        _log.info("serving", extra=started)

    def drain(self) -> None:
        """Take no new calls, let running jobs finish, and stop."""
        self._health.servicer.enter_graceful_shutdown()
        self._service.draining = True
        start = time.monotonic()
        ended = self._grpc.stop(self._settings.drain_seconds)
        _log.info("draining")
        # Idle streams stay open, so the end of the last call cannot be waited for. A stream that
        # has had a reply since the start knows of the drain, and is closed when its job is done.
        ended.wait(_QUIET_SECONDS)
        while self._gate.active_since(start) and not ended.wait(0.05):
            pass
        self.stop()
        _log.info("stopped")

    def stop(self) -> None:
        self._at_stop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _grpc_server(
        self, models: ModelService, interceptors: tuple[grpc.ServerInterceptor, ...]
    ) -> grpc.Server:
        server = grpc.server(
            ThreadPoolExecutor(self._settings.max_streams, "veilmul-call"),
            interceptors=[self._gate, *interceptors],
            options=_SERVER_OPTIONS,
            maximum_concurrent_rpcs=self._settings.max_streams,
        )
        for name, service in ((wire.SERVICE, self._service), (MODELS_SERVICE, models)):
            handlers = grpc.method_handlers_generic_handler(name, service.handlers())
            server.add_generic_rpc_handlers([handlers])
        health_pb2_grpc.add_HealthServicer_to_server(self._health.servicer, server)
        services = (wire.SERVICE, MODELS_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(services, server)
        return server

    def _gauged_metrics(self) -> Metrics:
        metrics = Metrics()
        metrics.device_bytes.set(self.engine.memory)
        metrics.tenants_current.set_function(lambda: self._access.is_current)
        for tier in self.store.tier_bytes():
            metrics.budget_bytes.labels(tier).set(getattr(self.store.budgets, tier))
            metrics.stored_bytes.labels(tier).set_function(
                lambda tier=tier: self.store.tier_bytes()[tier]  # type: ignore[misc]
            )
        return metrics

    def _tidy(self) -> None:
        self._access.refresh()
        self._gate.cancel_silent(self._settings.idle_seconds)
        self.store.expire(self._settings.expire_seconds)


def _repeat(chore: Callable[[], None], seconds: float) -> threading.Event:
    """Until the event is set."""
    stopped = threading.Event()

    def run() -> None:
        while not stopped.wait(seconds):
            try:
                chore()
            except Exception:
                _log.exception("a chore failed")

    threading.Thread(target=run, name="veilmul-chores", daemon=True).start()
    return stopped


def _engine(settings: ServerSettings) -> Engine:
    if not settings.ray:
        return choose_engine(settings.device)
    require_extra("ray", "--ray")
    from veilmul_server.engine.sharded import ShardedEngine

    return ShardedEngine(settings.ray, settings.device)


def _budgets(settings: ServerSettings, engine: Engine) -> Budgets:
    # The rest of the device is for products in progress, and on a CPU for the host tier too.
    device_share = 0.5 if engine.device_name.endswith("CPU") else 0.8
    return Budgets(
        settings.device_memory or int(engine.memory * device_share),
        settings.host_memory or psutil.virtual_memory().total // 4,
        settings.disk_space,
        settings.spill_folder,
    )
