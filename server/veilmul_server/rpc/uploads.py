"""Putting a matrix together from the parts of an upload."""

import hashlib

from veilmul_common import veilmul_pb2 as pb
from veilmul_common.arrays import Bytes
from veilmul_common.protocol.keystream import Keystream
from veilmul_common.protocol.params import MAX_FEATURES, MAX_PAYLOAD_BYTES, RING_DEGREE, WIDE_BYTES
from veilmul_server.errors import Refusal
from veilmul_server.identity.tenants import Tenant
from veilmul_server.rpc.products import require_key
from veilmul_server.storage.store import Store


class Upload:
    """A matrix that is arriving in parts.

    Nothing can find the matrix until its last part is in, so half of one is never served.
    """

    def __init__(self, store: Store, tenant: Tenant, first: pb.MatrixPart) -> None:
        self._shape = first.outputs, first.inputs, first.value_bytes
        if not (
            0 < first.outputs <= MAX_FEATURES + RING_DEGREE
            and 0 < first.inputs <= MAX_FEATURES
            and (0 < first.value_bytes <= 8 or first.value_bytes == WIDE_BYTES)
        ):
            raise Refusal(f"a matrix of (outputs, inputs, bytes) = {self._shape} is out of range")
        self._store = store
        self._entry = store.reserve(tenant, self._shape)
        self._digest = hashlib.sha256()
        self._row = self._column = self._panel = 0

    def add(self, part: pb.MatrixPart, values: Bytes, message: bytes) -> bool:
        """Take the next part. True means that it was the last, and the matrix is stored."""
        outputs, inputs, width = self._shape
        if self._row == 0:
            self._panel = part.columns
        size = part.rows * part.columns * width
        bottom, right = self._row + part.rows, self._column + part.columns
        if (
            (part.outputs, part.inputs, part.value_bytes) != self._shape
            or part.columns != self._panel
            or bottom > outputs
            or right > inputs
            or not 0 < size <= MAX_PAYLOAD_BYTES
            or values.size != (0 if part.seed else size)
        ):
            raise Refusal("a part does not fit its place in the matrix")
        if part.seed:
            values = Keystream(require_key(part.seed)).rows(1, size)
        target = self._entry.matrix[self._row : bottom, self._column : right]
        target[...] = values.reshape(target.shape)
        self._digest.update(message)
        self._row = bottom % outputs
        if bottom == outputs:
            self._column = right
        if self._column == inputs:
            self._store.commit(self._entry, self._digest.digest())
        return self._column == inputs

    def abandon(self) -> None:
        self._store.abandon(self._entry)
