"""The protocol: one exact, masked, checked integer product y = W·x. No networking is done here."""

from typing import NamedTuple

from veilmul.secret.freivalds import Check, Checker
from veilmul.secret.hiding import HidingKey
from veilmul.secret.masking import Integers, Mask
from veilmul.secret.pads import NO_PADS, PadPool
from veilmul.stats import Tally
from veilmul_common import words
from veilmul_common.errors import IntegrityError
from veilmul_common.jit import Bytes, Fixed, Words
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
        check: Checker,
        hiding: HidingKey | None,
        pads: PadPool | None,
    ) -> None:
        self.params = params
        self.pads = pads
        self._mask = Mask(params, alpha)
        self._outputs = outputs
        self._check = check
        self._hiding = hiding

    def mask(self, x: Fixed, upcoming: int, tally: Tally) -> tuple[Bytes, Ticket]:
        """What to send for `x`. Every call uses up new pads, so a retry must call this again."""
        pads = self.pads.take(len(x), upcoming) if self.pads else NO_PADS
        tally.lap("pads")
        masked = self._mask.apply(x, pads.inputs)
        tally.lap("mask")
        stack = self._hiding.expect(masked.view("u8").reshape(x.shape)) if self._hiding else None
        ticket = Ticket(pads.outputs, self._check.expect(x), stack)
        tally.lap("check")
        return masked, ticket

    def unmask(self, reply: Bytes, ticket: Ticket, tally: Tally) -> Integers:
        """W·x, or IntegrityError."""
        rows, width = len(ticket.expected), self.params.reply_bytes
        z = read_reply(reply, rows, self._outputs, width, hidden=self._hiding is not None)
        if self._hiding and ticket.expected_stack is not None:
            z = self._hiding.decrypt(z, ticket.expected_stack, exact=False)
        y = self._mask.remove(z, ticket.pads)
        tally.lap("unmask")
        self._check.verify(y.view("u8"), ticket.expected, "a product")
        tally.counts["products_checked"] += rows
        tally.lap("check")
        return y


def read_full_product(
    reply: Bytes, sent: Words, outputs: int, check: Check, hiding: HidingKey | None
) -> Words:
    """W·sent in full words, as a hint needs it, or IntegrityError.

    Unchecked, a server could use one wrong matrix for hint and products, and learn from being
    accepted which features are zero.
    """
    z = read_reply(reply, len(sent), outputs, 8, hidden=hiding is not None)
    if hiding:
        z = hiding.decrypt(z, hiding.expect(sent), exact=True)
    check.verify(z, check.expect(sent), "a hint")
    return z


def read_reply(reply: Bytes, rows: int, outputs: int, width: int, *, hidden: bool) -> Words:
    expected = rows * stored_outputs(outputs, hidden=hidden) * width
    if reply.size != expected:
        raise IntegrityError(f"a reply has {reply.size:,} bytes where {expected:,} belong")
    return words.unpack(reply, width, rows)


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
