"""Some rows of a call on their way through the protocol: encode, mask, and later unmask, decode.

There are two kinds of chunk. A `FloatChunk` is the quicker, since it passes over memory only once.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from veilmul.secret.encoding import Codec
from veilmul.secret.pads.stock import Pads
from veilmul.secret.product import MatrixProduct, Product
from veilmul_common.arrays import Array, Bytes, Floats


class MaskedChunk(NamedTuple):
    """A chunk whose requests are filled in. `unmask(replies, out)` leaves off any filler rows."""

    row_units: Floats
    unmask: Callable[[list[Bytes], Array], None]


class FloatChunk:
    """Rows that are encoded as they are masked: those of a matrix in standard precision."""

    def __init__(self, x: Array, codec: Codec, product: MatrixProduct) -> None:
        self._x, self._codec, self._product = x, codec, product

    def mask(self, pads: list[Pads], requests: list[Bytes]) -> MaskedChunk:
        codec, product = self._codec, self._product
        ticket, row_units = product.mask_floats(self._x, codec, pads[0], requests[0])

        def unmask(replies: list[Bytes], out: Array) -> None:
            product.unmask_floats(replies[0], ticket, codec, row_units, out)

        return MaskedChunk(row_units, unmask)


class IntegerChunk:
    """Rows that are encoded before they are masked: in high precision, or for a convolution."""

    def __init__(self, x: Array, codec: Codec, products: Sequence[Product]) -> None:
        self._codec, self._products = codec, products
        self._operands, self._units = codec.encode(x)

    def mask(self, pads: list[Pads], requests: list[Bytes]) -> MaskedChunk:
        # `unmask` must not refer to self, or the operands would stay in memory during the wait.
        codec, products, units = self._codec, self._products, self._units
        work = zip(products, self._operands, pads, requests, strict=True)
        tickets = [product.mask(x, own, request) for product, x, own, request in work]

        def unmask(replies: list[Bytes], out: Array) -> None:
            answered = zip(products, replies, tickets, strict=True)
            results = [product.unmask(reply, ticket) for product, reply, ticket in answered]
            codec.decode(results, units, out)

        return MaskedChunk(units.main, unmask)


def new_chunk(x: Array, codec: Codec, products: Sequence[Product]) -> FloatChunk | IntegerChunk:
    if isinstance(products[0], MatrixProduct) and not codec.high:
        return FloatChunk(x, codec, products[0])
    return IntegerChunk(x, codec, products)
