"""Building the product requests for one stored matrix."""

from veilmul.net.stored import StoredMatrix
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.arrays import Bytes
from veilmul_common.protocol import wire
from veilmul_common.protocol.params import Params
from veilmul_common.protocol.shapes import ProductShape


class Requests:
    """A builder of the messages that ask for one stored matrix's products."""

    def __init__(
        self, stored: StoredMatrix, shape: ProductShape, params: Params, priority: pb.Priority
    ) -> None:
        self._row_bytes = shape.inputs * params.word_bytes
        self._template = pb.Product(
            matrix=stored.id,
            word_bytes=params.word_bytes,
            reply_bytes=params.reply_bytes,
            priority=priority,
            convolution=wire.geometry_message(shape.geometry) if shape.geometry else None,
        )

    def for_server(self, rows: int) -> tuple[bytes, Bytes]:
        """A message, and the rows of bytes in it that the words must be written to."""
        request = pb.Request(product=self._template)
        request.product.rows = rows
        message, values = wire.blank_frame(rows * self._row_bytes, request)
        return message, values.reshape(rows, self._row_bytes)

    def for_dealer(self, key: bytes, rows: int) -> bytes:
        request = pb.Request(product=self._template)
        request.product.rows, request.product.pad_key = rows, key
        return request.SerializeToString()

    def for_seed(self, seed: bytes, rows: range) -> bytes:
        request = pb.Request(product=self._template)
        request.product.rows = len(rows)
        request.product.seeded.seed, request.product.seeded.first_row = seed, rows.start
        return request.SerializeToString()
