"""A float matrix on the server: encode, mask, send, unmask, check, decode, chunk by chunk."""

import threading
import weakref

import numpy as np

from veilmul.arrays import Rows
from veilmul.net.pipeline import Job, Step
from veilmul.net.stored import StoredMatrix
from veilmul.scheme import PadChoice, Scheme, choose_scheme
from veilmul.secret.encoding import Codec, encode_matrix
from veilmul.secret.product import bucket
from veilmul.secret.resolution import LossWatch, Resolution
from veilmul.session import Session
from veilmul.stats import Tally
from veilmul.upload import Term, chunk_rows, upload_term
from veilmul_common import balance
from veilmul_common.errors import InputError, VeilmulError
from veilmul_common.jit import Array, Bytes, Floats


class Remote:
    """Takes rows that are known to be finite and of the right width."""

    def __init__(
        self,
        session: Session,
        scheme: Scheme,
        codec: Codec,
        terms: list[Term],
        resolution: Resolution | None,
    ) -> None:
        self.session = session
        self.scheme = scheme
        self._state: tuple[Codec, list[Term], Resolution | None] | None = codec, terms, resolution
        self._row_bytes = max(scheme.row_bytes) * max(codec.rows_per_row)
        self._stored = [term.stored for term in terms]
        self._when_forgotten = weakref.finalize(
            self, _release_later, weakref.ref(session), self._stored
        )
        self._when_forgotten.atexit = False
        session.holders.add(self)

    def sent_rows(self, rows: int) -> int:
        return bucket(rows) if self.session.level == 3 and rows else rows

    def multiply(self, rows: Rows, out: Array) -> None:
        """Fill `out`. If this raises, `out` must not be used."""
        with self.session.guarded():
            codec, terms, resolution = self._open_state()
            if rows.count:
                watch = LossWatch(resolution) if resolution and resolution.needed else None
                self.session.run(self._job(codec, terms, watch, rows, out))
                if watch:
                    watch.conclude()

    def prepare(self, rows: int) -> None:
        if isinstance(rows, bool) or not isinstance(rows, int | np.integer) or rows < 0:
            raise InputError(f"rows must be a whole number, 0 or more, got {rows!r}")
        with self.session.guarded():
            codec, terms, _ = self._open_state()
            tally = Tally()
            for term, times in zip(terms, codec.rows_per_row, strict=True):
                if term.product.pads:
                    term.product.pads.prepare(self.sent_rows(int(rows)) * times)
            tally.lap("pads")
            self.session.meter.add(tally)

    def discard(self) -> None:
        self._state = None

    def close(self) -> None:
        self.discard()
        if self._when_forgotten.detach():
            self.session.release(self._stored)

    def _open_state(self) -> tuple[Codec, list[Term], Resolution | None]:
        state = self._state
        if state is None:
            raise VeilmulError("the matrix is closed")
        return state

    def _job(
        self, codec: Codec, terms: list[Term], watch: LossWatch | None, rows: Rows, out: Array
    ) -> Job:
        total = self.sent_rows(rows.count)
        step = chunk_rows(total, self._row_bytes)

        def begin(index: int, tally: Tally) -> Step:
            start, stop = index * step, min((index + 1) * step, total)
            x = rows.read(start, stop)
            encoded = codec.encode(x)
            tally.lap("encode")
            messages, tickets = [], []
            for term, operand, times in zip(
                terms, encoded.operands, codec.rows_per_row, strict=True
            ):
                masked, ticket = term.product.mask(operand, (total - start) * times, tally)
                messages.append(
                    self.session.request(term.stored, masked, len(operand), codec.params)
                )
                tickets.append(ticket)
            encoded = encoded._replace(operands=())  # frees them while the chunk is in flight
            tally.lap("mask")

            def finish(replies: list[Bytes], tally: Tally) -> None:
                products = [
                    term.product.unmask(reply, ticket, tally)
                    for term, reply, ticket in zip(terms, replies, tickets, strict=True)
                ]
                target = out[start:stop]
                codec.decode(products, encoded, target)
                if watch:
                    watch.inspect(start, x, encoded.units, target)
                tally.counts["calls"] += index == 0
                tally.counts["rows"] += len(target)
                tally.lap("decode")

            return Step(messages, self._stored, finish)

        return Job(-(-total // step), step * self._row_bytes, begin)


def upload_matrix(
    session: Session,
    matrix: Array,
    *,
    pads: PadChoice,
    hide: bool,
    high: bool,
    input_scale: Floats | None = None,
    watch_losses: bool = True,
) -> Remote:
    """Put a finite, contiguous float matrix on the server."""
    with session.guarded(), session.setup_lock:
        tally = Tally()
        outputs, inputs = matrix.shape
        scheme = choose_scheme(session, outputs, inputs, pads, hide=hide, high=high)
        factors = balance.column_factors(matrix, input_scale)
        codec, parts = encode_matrix(
            matrix, factors, scheme.params, hidden=scheme.hidden, high=high
        )
        resolution = Resolution(matrix, codec) if watch_losses else None
        terms: list[Term] = []
        try:
            while parts:
                terms.append(upload_term(session, parts.pop(0), scheme))
        except BaseException:
            session.release([term.stored for term in terms])
            raise
        tally.lap("setup")
        session.meter.add(tally)
        return Remote(session, scheme, codec, terms, resolution)


def _release_later(session: "weakref.ref[Session]", stored: list[StoredMatrix]) -> None:
    # The collector may run in a thread that holds a gRPC lock, so the call needs its own thread.
    if (living := session()) and not living.closed:
        threading.Thread(target=living.release, args=(stored,), daemon=True).start()
