"""The protocol: one exact, masked, checked integer product y = W·x. No networking is done here."""

from typing import NamedTuple, Protocol

import numpy as np

from veilmul.secret.encoding import Codec
from veilmul.secret.freivalds import require_equal
from veilmul.secret.masking import Mask
from veilmul.secret.matrices import MatrixSecrets
from veilmul.secret.pads.stock import Pads
from veilmul_common.arrays import Array, Bytes, Fixed, Floats, Integers, Words
from veilmul_common.protocol.shapes import ProductShape
from veilmul_common.protocol.wire import reply_rows


class Ticket(NamedTuple):
    """What the client keeps of a request until its reply comes."""

    pads: Words  # W·R
    expected: Words  # u·x
    expected_stack: Words | None = None


class Product(Protocol):
    """The client's two halves of a product with one integer matrix."""

    def mask(self, x: Fixed, pads: Pads, request: Bytes) -> Ticket:
        """Fill `request` with the masked rows. This uses the pads up, so a retry needs new ones."""

    def unmask(self, reply: Bytes, ticket: Ticket) -> Integers:
        """W·x, or IntegrityError."""


class MatrixProduct:
    """A `Product` with a plain matrix, which can also encode and decode floats on the way."""

    def __init__(self, shape: ProductShape, mask: Mask, secrets: MatrixSecrets) -> None:
        self._shape, self._mask = shape, mask
        self._check, self._hiding = secrets.check, secrets.hiding

    def mask(self, x: Fixed, pads: Pads, request: Bytes) -> Ticket:
        expected = self._mask.apply(x, pads, self._check.u, request)
        return self._ticket(pads, expected, request)

    def unmask(self, reply: Bytes, ticket: Ticket) -> Integers:
        z = self._decrypted(reply, ticket)
        y, found = self._mask.remove(z, ticket.pads, self._check.r)
        require_equal(found, ticket.expected, "a product")
        return y

    def mask_floats(
        self, x: Array, codec: Codec, pads: Pads, request: Bytes
    ) -> tuple[Ticket, Floats]:
        """Encode and `mask` in one pass. Also returns the rows' units."""
        expected, units = self._mask.apply_to_floats(x, codec, pads, self._check.u, request)
        return self._ticket(pads, expected, request), units

    def unmask_floats(
        self, reply: Bytes, ticket: Ticket, codec: Codec, row_units: Floats, out: Array
    ) -> None:
        """`unmask` and decode in one pass. After an IntegrityError, `out` must not be used."""
        z = self._decrypted(reply, ticket)
        found = self._mask.remove_to_floats(z, ticket.pads, self._check.r, codec, row_units, out)
        require_equal(found, ticket.expected, "a product")

    def _ticket(self, pads: Pads, expected: Words, request: Bytes) -> Ticket:
        stack = self._hiding.expect(request) if self._hiding else None
        return Ticket(pads.outputs, expected, stack)

    def _decrypted(self, reply: Bytes, ticket: Ticket) -> Bytes:
        """The reply as if the server had multiplied by the matrix itself."""
        row_bytes = self._shape.reply_words * self._mask.params.reply_bytes
        z = reply_rows(reply, len(ticket.expected), row_bytes)
        if self._hiding and ticket.expected_stack is not None:
            factor = self._mask.outside_inverse
            return self._hiding.decrypt(z, ticket.expected_stack, factor).view(np.uint8)
        return z
