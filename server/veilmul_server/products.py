"""From a product request to a task for the scheduler."""

from collections.abc import Callable

from veilmul_common import veilmul_pb2 as pb
from veilmul_common.jit import Bytes
from veilmul_common.params import MAX_PAYLOAD_BYTES
from veilmul_server.engine import Engine
from veilmul_server.errors import Refusal
from veilmul_server.policy import URGENCIES, Task
from veilmul_server.store import Entry, Store
from veilmul_server.tenants import Tenant

_URGENCY = {pb.PRIORITY_URGENT: 0, pb.PRIORITY_NORMAL: 1, pb.PRIORITY_BATCH: 2}


class Products:
    def __init__(self, engine: Engine, store: Store) -> None:
        self._engine = engine
        self._store = store

    def task(
        self,
        tenant: Tenant,
        entry: Entry,
        product: pb.Product,
        values: Bytes,
        wanted: Callable[[], bool],
    ) -> Task:
        outputs, inputs, _ = entry.matrix.shape
        rows, word_bytes, reply_bytes = product.rows, product.word_bytes, product.reply_bytes
        if word_bytes not in (5, 8) or not word_bytes - 2 <= reply_bytes <= word_bytes:
            raise Refusal("words have 5 or 8 bytes, and a reply leaves off at most 2 of them")
        if not 0 < rows * outputs * reply_bytes <= MAX_PAYLOAD_BYTES:
            raise Refusal(f"a reply must have 1 to {MAX_PAYLOAD_BYTES:,} bytes")
        if values.size != rows * inputs * word_bytes:
            raise Refusal(f"{values.size:,} bytes are not {rows:,} rows of {inputs:,} words")

        def compute(joined: Bytes) -> Bytes:
            return self._engine.multiply(self._store.operand(entry), joined, reply_bytes)

        urgency = max(_URGENCY.get(product.priority, 1), URGENCIES.index(tenant.priority))
        kind = entry, word_bytes, reply_bytes
        return Task(tenant.name, urgency, kind, values.reshape(rows, inputs, -1), compute, wanted)
