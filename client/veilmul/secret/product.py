"""The protocol: one exact, masked, checked integer product y = W·x. No networking is done here."""

from typing import NamedTuple

import numpy as np

from veilmul.secret.convolution import SampleCheck
from veilmul.secret.encoding import Integers, Scales
from veilmul.secret.freivalds import Check, require_equal
from veilmul.secret.hiding import HidingKey
from veilmul.secret.masking import Mask
from veilmul.secret.pads import Draw, PadPool
from veilmul.stats import Tally
from veilmul_common.errors import IntegrityError
from veilmul_common.jit import Array, Bytes, Words
from veilmul_common.params import RING_DEGREE, Params


class Ticket(NamedTuple):
    """What the client keeps of a request until its reply comes."""

    pads: Words
    expected: Words
    expected_stack: Words | None


class Product:
    """The secrets that belong to one stored integer matrix."""

    def __init__(
        self,
        params: Params,
        alpha: int,
        outputs: int,
        check: Check | SampleCheck,
        hiding: HidingKey | None,
        pads: PadPool | None,
    ) -> None:
        self.params = params
        self.pads = pads
        self._mask = Mask(params, alpha)
        self._outputs = outputs
        self._hiding = hiding
        # A matrix's check rides along with the mask. A convolution's takes passes of its own.
        self._u = check.u if isinstance(check, Check) else None
        self._r = check.r if isinstance(check, Check) else None
        self._sample_check = check if isinstance(check, SampleCheck) else None

    def mask(
        self, x: Array, scales: Scales | None, draw: Draw, request: Bytes, tally: Tally
    ) -> Ticket:
        """Fill `request` as `Mask.apply` does. It uses up new pads, so a retry calls it again."""
        pads = draw.take(len(x))
        tally.lap("pads")
        b = request.reshape(len(x), x.shape[1] * self.params.word_bytes)
        expected = self._mask.apply(x, pads.inputs, self._u, b, scales)
        if self._sample_check:
            expected = self._sample_check.expect(x)
        stack = self._hiding.expect(b.view(np.uint64)) if self._hiding else None
        tally.lap("mask")
        return Ticket(pads.outputs, expected, stack)

    def unmask(self, reply: Bytes, ticket: Ticket, tally: Tally) -> Integers:
        """W·x, or IntegrityError."""
        y = np.empty((len(ticket.expected), self._outputs), np.int64)
        self.unmask_into(y, None, reply, ticket, tally)
        return y

    def unmask_into(
        self, y: Array, scales: Scales | None, reply: Bytes, ticket: Ticket, tally: Tally
    ) -> None:
        """Fill `y` as `Mask.remove` does. After an IntegrityError it must not be used."""
        rows, width = len(ticket.expected), self.params.reply_bytes
        z = read_reply(reply, rows, self._outputs, width, hidden=self._hiding is not None)
        if self._hiding and ticket.expected_stack is not None:
            z = self._hiding.decrypt(z, ticket.expected_stack, exact=False).view(np.uint8)
        found = self._mask.remove(z, ticket.pads, self._r, y, scales)
        if self._sample_check:
            found = self._sample_check.project(y)
        require_equal(found, ticket.expected, "a product")
        tally.counts["products_checked"] += rows
        tally.lap("unmask")


def read_full_product(
    reply: Bytes, sent: Words, outputs: int, check: Check, hiding: HidingKey | None
) -> Words:
    """W·sent in full words, as a hint needs it, or IntegrityError.

    Unchecked, a server could use one wrong matrix for hint and products, and learn from being
    accepted which features are zero.
    """
    raw = read_reply(reply, len(sent), outputs, 8, hidden=hiding is not None)
    z = hiding.decrypt(raw, hiding.expect(sent), exact=True) if hiding else raw.view(np.uint64)
    check.verify(z, check.expect(sent), "a hint")
    return z


def read_reply(reply: Bytes, rows: int, outputs: int, width: int, *, hidden: bool) -> Bytes:
    """Its bytes, a row for each of the request's."""
    expected = rows * stored_outputs(outputs, hidden=hidden) * width
    if reply.size != expected:
        raise IntegrityError(f"a reply has {reply.size:,} bytes where {expected:,} belong")
    return reply.reshape(rows, -1)


def stored_outputs(outputs: int, *, hidden: bool) -> int:
    """How many rows the server's matrix has."""
    return outputs + RING_DEGREE if hidden else outputs


def rows_to_send(level: int, rows: int) -> int:
    return bucket(rows) if level == 3 and rows else rows


def bucket(rows: int) -> int:
    """Level 3's row count: a power of two from 4 to 256, then four steps to each doubling."""
    bits = (max(rows, 4) - 1).bit_length()
    step = 1 << (bits if rows <= 256 else bits - 3)
    return -(-rows // step) * step
