"""The gRPC handlers."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from veilmul_common import __version__
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.arrays import Bytes
from veilmul_common.protocol import wire
from veilmul_common.protocol.params import PROTOCOL_VERSION
from veilmul_server.engine import Engine
from veilmul_server.identity.tenants import Tenant
from veilmul_server.rpc.calls import Calls
from veilmul_server.rpc.products import Products
from veilmul_server.rpc.uploads import Upload
from veilmul_server.runtime.logs import fields
from veilmul_server.scheduling.scheduler import Scheduler
from veilmul_server.storage.store import Store

_log = logging.getLogger(__name__)


class Service:
    """The gRPC service for uploads and products."""

    def __init__(
        self,
        engine: Engine,
        store: Store,
        scheduler: Scheduler,
        calls: Calls,
        deployment: str,
    ) -> None:
        self._engine = engine
        self._store = store
        self._scheduler = scheduler
        self._calls = calls
        self._metrics = calls.metrics
        self._deployment = deployment
        self._products = Products(engine, store)
        self._computed = calls.metrics.requests.labels("Compute", "OK")
        self.draining = False

    def handlers(self) -> dict[str, Any]:
        return {
            "Describe": self._calls.unary("Describe", pb.DescribeRequest, self.describe),
            "Release": self._calls.unary("Release", pb.ReleaseRequest, self.release),
            "Compute": grpc.stream_stream_rpc_method_handler(self.compute),
        }

    def describe(self, request: pb.DescribeRequest, tenant: Tenant, _: object) -> bytes:
        ids = fields(
            tenant=tenant.name, user=_id_text(request.user), device=_id_text(request.device)
        )
        _log.info("client connected", extra=ids)
        return pb.ServerInfo(
            protocol=PROTOCOL_VERSION,
            version=__version__,
            device=self._engine.device_name,
            engine=self._engine.name,
            deployment=self._deployment,
            queued=self._scheduler.queued,
            busy=self._scheduler.busy_share,
            stored_bytes=self._store.tenant_bytes(tenant.name),
            stored_limit=tenant.stored_bytes,
        ).SerializeToString()

    def release(self, request: pb.ReleaseRequest, tenant: Tenant, _: object) -> bytes:
        for digest in request.matrices:
            self._store.release(tenant.name, digest)
        return pb.Released().SerializeToString()

    def compute(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        caller = self._calls.access.caller(context)
        upload: Upload | None = None
        try:
            with self._calls.refusals("Compute", context):
                for message in requests:
                    values, request = wire.unframe(message, pb.Request)
                    tenant = caller()
                    if request.HasField("part"):
                        upload = upload or Upload(self._store, tenant, request.part)
                        if upload.add(request.part, values, message):
                            upload = None
                        reply = pb.Reply(draining=self.draining).SerializeToString()
                    else:
                        reply = self._multiply(tenant, request.product, values, context.is_active)
                    self._computed.inc()
                    self._metrics.received_bytes.inc(len(message))
                    self._metrics.sent_bytes.inc(len(reply))
                    yield reply
        finally:
            if upload:
                upload.abandon()

    def _multiply(
        self, tenant: Tenant, product: pb.Product, values: Bytes, wanted: Callable[[], bool]
    ) -> bytes:
        entry = self._store.find(tenant.name, product.matrix)
        if entry is None:
            return pb.Reply(missing=True, draining=self.draining).SerializeToString()
        result = self._scheduler.run(self._products.task(tenant, entry, product, values, wanted))
        return wire.frame(result.reshape(-1), pb.Reply(draining=True) if self.draining else None)


def _id_text(identity: bytes) -> str:
    """Plain ids as they are, and keyed hashes in hex."""
    text = identity[:256].decode(errors="replace")
    return text if text.isprintable() and "\ufffd" not in text else identity[:16].hex()
