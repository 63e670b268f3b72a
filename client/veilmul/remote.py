"""A float matrix on the server: encode, mask, send, unmask, check, decode, chunk by chunk."""

import threading
from collections.abc import Callable

from numpy.typing import DTypeLike

from veilmul.arrays import Rows
from veilmul.net.pipeline import Job, Step, chunk_rows
from veilmul.options import require_count
from veilmul.scheme import PadChoice, Scheme
from veilmul.secret.convolution import SampleCodec
from veilmul.secret.encoding import NO_UNITS, Codec, EncodedRows
from veilmul.secret.pads import Draw, PadPool
from veilmul.secret.product import rows_to_send
from veilmul.secret.resolution import LossWatch, Resolution
from veilmul.session import Session
from veilmul.stats import Tally
from veilmul.terms import Known, Term, make_term
from veilmul_common.errors import VeilmulError
from veilmul_common.geometry import Geometry
from veilmul_common.jit import Array, Bytes

_GEOMETRIES_KEPT = 4


class Remote:
    """Takes rows that are known to be finite and of the right width."""

    def __init__(
        self,
        session: Session,
        scheme: Scheme,
        codec: Codec,
        terms: list[Term],
        resolution: Resolution | None = None,
    ) -> None:
        self.session = session
        self.scheme = scheme
        self._state: tuple[Codec, list[Term], Resolution | None] | None = codec, terms, resolution
        self._row_bytes = max(scheme.row_bytes) * max(codec.rows_per_row)
        self._stored = [term.requests.stored for term in terms]
        self.release: Callable[[], None] = lambda: None  # set if the upload is this object's own
        session.holders.add(self)

    def sent_rows(self, rows: int) -> int:
        return rows_to_send(self.session.level, rows)

    def blank_result(self, rows: Rows, dtype: DTypeLike) -> Array:
        return self.session.results.empty(rows.count, self.scheme.outputs, dtype)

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
        require_count("rows", rows)
        self.prepare_sent(self.sent_rows(int(rows)))

    def prepare_sent(self, rows: int) -> None:
        """As `prepare`, for a count that has its filler rows in it already."""
        with self.session.guarded():
            codec, terms, _ = self._open_state()
            tally = Tally()
            for pool, times in _pools(codec, terms):
                if pool:
                    pool.prepare(rows * times)
            tally.lap("pads")
            self.session.meter.add(tally)

    def discard(self) -> None:
        self._state = None

    def close(self) -> None:
        self.discard()
        self.release()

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
        draws = [Draw(pool, total * times) for pool, times in _pools(codec, terms)]

        def begin(index: int, tally: Tally) -> Step:
            start, stop = index * step, min((index + 1) * step, total)
            x = rows.read(start, stop)
            scales = codec.scales(len(x))
            encoded = EncodedRows((x,), scales.row_units, NO_UNITS) if scales else codec.encode(x)
            tally.lap("encode")
            messages, tickets = [], []
            for term, operand, draw in zip(terms, encoded.operands, draws, strict=True):
                message, request = term.requests.for_server(*operand.shape)
                tickets.append(term.product.mask(operand, scales, draw, request, tally))
                messages.append(message)
            encoded = encoded._replace(operands=())  # frees them while the chunk is in flight

            def finish(replies: list[Bytes], tally: Tally) -> None:
                target = out[start:stop]
                if scales:
                    terms[0].product.unmask_into(target, scales, replies[0], tickets[0], tally)
                else:
                    products = [
                        term.product.unmask(reply, ticket, tally)
                        for term, reply, ticket in zip(terms, replies, tickets, strict=True)
                    ]
                    codec.decode(products, encoded, target)
                if watch:
                    watch.inspect(start, x, encoded.units, target)
                tally.counts["calls"] += index == 0
                tally.counts["rows"] += len(target)
                tally.lap("unmask")

            return Step(messages, self._stored, finish)

        return Job(-(-total // step), step * self._row_bytes, begin)


def _pools(codec: Codec, terms: list[Term]) -> list[tuple[PadPool | None, int]]:
    """Each term's pads, and how many it uses for one of the caller's rows."""
    pairs = zip(terms, codec.rows_per_row, strict=True)
    return [(term.product.pads, times) for term, times in pairs]


class RemoteKernel:
    """A convolution kernel on the server. Each size of input has pads of its own."""

    def __init__(self, session: Session, pads: PadChoice, codec: Codec, known: list[Known]) -> None:
        self.session = session
        self._pads: PadChoice = pads
        self._state: tuple[Codec, list[Known]] | None = codec, known
        self._lock = threading.Lock()
        self._by_geometry: dict[Geometry, Remote] = {}  # the one used last is last
        session.holders.add(self)

    def at(self, geometry: Geometry) -> Remote:
        self.session.refuse_if_closed()
        with self._lock:
            remote = self._by_geometry.pop(geometry, None) or self._set_up(geometry)
            self._by_geometry[geometry] = remote
            if len(self._by_geometry) > _GEOMETRIES_KEPT:
                del self._by_geometry[next(iter(self._by_geometry))]
            return remote

    def discard(self) -> None:
        self._state = None

    def _set_up(self, geometry: Geometry) -> Remote:
        session, state = self.session, self._state
        if state is None:
            raise VeilmulError("the client is closed")
        codec, known = state
        sizes = geometry.outputs, geometry.inputs
        with session.setting_up(*sizes, self._pads, high=codec.high, convolution=True) as scheme:
            terms = [make_term(session, each, scheme, geometry) for each in known]
            return Remote(session, scheme, SampleCodec(codec, geometry), terms)
