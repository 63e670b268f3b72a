"""Building the product requests for one stored matrix."""

from veilmul.net.stored import Stored
from veilmul_common import veilmul_pb2 as pb
from veilmul_common import wire
from veilmul_common.geometry import Geometry
from veilmul_common.jit import Bytes
from veilmul_common.params import Params


class Requests:
    def __init__(
        self,
        stored: Stored,
        params: Params,
        priority: pb.Priority,
        geometry: Geometry | None = None,
    ) -> None:
        self.stored = stored
        self._template = pb.Product(
            matrix=stored.id,
            word_bytes=params.word_bytes,
            reply_bytes=params.reply_bytes,
            priority=priority,
            convolution=wire.geometry_message(geometry) if geometry else None,
        )

    def for_server(self, rows: int, inputs: int) -> tuple[bytes, Bytes]:
        """A message, and the place in it that the rows' words must be written to."""
        request = pb.Request(product=self._template)
        request.product.rows = rows
        return wire.blank_frame(rows * inputs * self._template.word_bytes, request)

    def for_dealer(self, key: bytes, rows: int) -> bytes:
        request = pb.Request(product=self._template)
        request.product.rows, request.product.pad_key = rows, key
        return request.SerializeToString()
