"""The gRPC handlers for hosted models."""

import math
from typing import Any

import grpc
import numpy as np

from veilmul_common import models_pb2 as pb
from veilmul_common.arrays import Bytes
from veilmul_common.protocol import wire
from veilmul_server.errors import NotFound
from veilmul_server.hosting.bundle import Bundle
from veilmul_server.hosting.catalog import Catalog
from veilmul_server.hosting.whole import WholeModels
from veilmul_server.identity.tenants import Tenant
from veilmul_server.rpc.calls import Calls
from veilmul_server.scheduling.policy import URGENCIES, Task
from veilmul_server.scheduling.scheduler import Scheduler


class ModelService:
    """The gRPC service that lists, reads and runs hosted models."""

    def __init__(self, catalog: Catalog, scheduler: Scheduler, calls: Calls, device: str) -> None:
        self._catalog = catalog
        self._scheduler = scheduler
        self._calls = calls
        self._whole = WholeModels(catalog.store, device)
        catalog.watchers.append(self._whole.tidy)

    def handlers(self) -> dict[str, Any]:
        return {
            "List": self._calls.unary("List", pb.ListRequest, self.list),
            "Read": self._calls.unary("Read", pb.PieceRequest, self.read),
            "Run": self._calls.unary("Run", pb.RunRequest, self.run),
        }

    def list(self, *_: object) -> bytes:
        self._catalog.refresh()
        listing = pb.Listing()
        for name, bundle in self._catalog.bundles.items():
            count = sum(shape.outputs * shape.inputs for shape in bundle.shapes)
            count += sum(math.prod(tensor.shape) for tensor in bundle.manifest.tensors)
            listing.models.add(name=name, root=bundle.root, plugin=bundle.plugin, parameters=count)
        return listing.SerializeToString()

    def read(self, request: pb.PieceRequest, *_: object) -> bytes:
        bundle = self._bundle(request.root)
        if request.key not in bundle.pieces:
            raise NotFound("the model has no such piece")
        proof = [
            pb.Piece.Step(bit=bit, sibling=other) for bit, other in bundle.tree.proof(request.key)
        ]
        return wire.frame(bundle.pieces[request.key], pb.Piece(proof=proof))

    def run(self, request: pb.RunRequest, tenant: Tenant, context: grpc.ServicerContext) -> bytes:
        bundle = self._bundle(request.root)

        def compute(_: Bytes) -> Bytes:  # to the scheduler, one row that merges with nothing
            return np.frombuffer(self._whole.run(bundle, request), np.uint8)[None]

        urgency = max(URGENCIES.index("normal"), URGENCIES.index(tenant.priority))
        task = Task(
            tenant.name, urgency, object(), np.empty(1, np.uint8), compute, context.is_active
        )
        return self._scheduler.run(task).tobytes()

    def _bundle(self, root: bytes) -> Bundle:
        if bundle := self._catalog.find(root):
            return bundle
        raise NotFound("this server does not host that model, or no longer")
