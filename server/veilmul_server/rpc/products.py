"""From a product request to a task for the scheduler."""

import math
from collections.abc import Callable

import numpy as np

from veilmul_common import veilmul_pb2 as pb
from veilmul_common.arrays import Bytes
from veilmul_common.protocol import wire
from veilmul_common.protocol.geometry import Geometry
from veilmul_common.protocol.keystream import KEY_BYTES, Keystream, seeded_rows
from veilmul_common.protocol.params import MAX_PAYLOAD_BYTES, RING_DEGREE, WIDE_BYTES
from veilmul_server.engine import Engine, Operand
from veilmul_server.errors import Refusal
from veilmul_server.identity.tenants import Tenant
from veilmul_server.scheduling.policy import URGENCIES, Task
from veilmul_server.storage.store import Store
from veilmul_server.storage.tiers import Entry

_URGENCY = {pb.PRIORITY_URGENT: 0, pb.PRIORITY_NORMAL: 1, pb.PRIORITY_BATCH: 2}
_NARROWEST = 16  # the engine pads narrower rows, which would multiply what a request takes


class Products:
    """A maker of scheduler tasks from product requests, which it checks."""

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
        geometry = _geometry(product, entry) if product.HasField("convolution") else None
        outputs, inputs = (
            (geometry.outputs, geometry.inputs) if geometry else entry.matrix.shape[:2]
        )
        rows, word_bytes, reply_bytes = product.rows, product.word_bytes, product.reply_bytes
        if word_bytes not in (5, 8, WIDE_BYTES) or not word_bytes - 3 <= reply_bytes <= word_bytes:
            raise Refusal("words have 5, 8 or 11 bytes, and a reply leaves off at most 3 of them")
        is_wide = word_bytes == WIDE_BYTES
        if is_wide != (entry.shape[2] == WIDE_BYTES) or (is_wide and (geometry or product.pad_key)):
            raise Refusal("words of 11 bytes go only with a plain matrix of such words")
        row_bytes = max(outputs * reply_bytes, max(inputs, _NARROWEST) * word_bytes)
        if not 0 < rows * row_bytes <= MAX_PAYLOAD_BYTES:
            raise Refusal(f"a request and its reply must have 1 to {MAX_PAYLOAD_BYTES:,} bytes")
        if product.pad_key:
            values = _dealt_words(product.pad_key, rows, inputs, word_bytes)
        elif product.HasField("seeded"):
            seed, first = require_key(product.seeded.seed), product.seeded.first_row
            if first + rows > RING_DEGREE:
                raise Refusal(f"a seed has {RING_DEGREE} rows")
            values = seeded_rows(seed, range(first, first + rows), range(inputs * word_bytes))
        if values.size != rows * inputs * word_bytes:
            raise Refusal(f"{values.size:,} bytes are not {rows:,} rows of {inputs:,} words")

        def compute(joined: Bytes) -> Bytes:
            def multiply(operand: Operand) -> Bytes:
                if geometry:
                    return self._engine.convolve(operand, joined, geometry, reply_bytes)
                return self._engine.multiply(operand, joined, reply_bytes)

            return self._store.device.use(entry, multiply)

        urgency = max(_URGENCY.get(product.priority, 1), URGENCIES.index(tenant.priority))
        # A sample is a great many rows already, so convolutions are not merged.
        kind = object() if geometry else (entry, word_bytes, reply_bytes)
        return Task(tenant.name, urgency, kind, values.reshape(rows, inputs, -1), compute, wanted)


def _geometry(product: pb.Product, entry: Entry) -> Geometry:
    geometry = wire.read_geometry(product.convolution)
    if (geometry.out_channels, geometry.patch) != entry.matrix.shape[:2]:
        raise Refusal("the convolution does not fit the stored kernel")
    padded = product.rows * geometry.in_channels * math.prod(geometry.padded_size)
    if padded > MAX_PAYLOAD_BYTES:
        raise Refusal(f"the padded samples have more than {MAX_PAYLOAD_BYTES:,} values")
    return geometry


def require_key(key: bytes) -> bytes:
    if len(key) != KEY_BYTES:
        raise Refusal(f"a seed or a pad key has {KEY_BYTES} bytes")
    return key


def _dealt_words(key: bytes, rows: int, inputs: int, word_bytes: int) -> Bytes:
    words = Keystream(require_key(key)).words(rows, inputs)
    return np.ascontiguousarray(words[:, :, None].view(np.uint8)[:, :, :word_bytes])
