"""The requests that pad sources make: for a hint, and to a dealer."""

import dataclasses
from collections.abc import Callable

from veilmul.core.scheme import Scheme
from veilmul.core.session import Session
from veilmul.net.pipeline import Job, Pipeline, Step, chunk_rows
from veilmul.net.requests import Requests
from veilmul.net.stored import StoredMatrix
from veilmul.support.stats import Tally
from veilmul_common.arrays import Bytes
from veilmul_common.protocol.wire import CHUNK_BYTES


class SessionPadServers:
    """The `PadServers` of one stored matrix, reached over a session's links."""

    def __init__(self, session: Session, scheme: Scheme, stored: StoredMatrix) -> None:
        self._session, self._shape, self._stored = session, scheme.shape, stored
        self._params = scheme.params
        self._to_dealer = Requests(stored, scheme.shape, scheme.params, session.options.priority)

    def multiply_seeded(self, seed: bytes, rows: int, read: Callable[[range, Bytes], None]) -> None:
        session, shape, width = self._session, self._shape, self._params.word_bytes
        full_width = dataclasses.replace(self._params, reply_bytes=width)
        requests = Requests(self._stored, shape, full_width, session.options.priority)
        row_bytes = width * max(shape.inputs, shape.reply_words)
        step = min(chunk_rows(rows, row_bytes, hidden=shape.hidden), rows)  # both are powers of two

        def begin(index: int, _: Tally) -> Step:
            part = range(index * step, (index + 1) * step)
            message = requests.for_seed(seed, part)
            return Step([message], [self._stored], lambda replies, _: read(part, replies[0]))

        job = Job(rows // step, step * row_bytes, begin, is_setup=True)
        Pipeline(session.link, job, session.meter).run()

    def deal(self, key: bytes, rows: int) -> Bytes:
        session, got = self._session, list[Bytes]()
        assert session.dealer is not None

        def begin(_: int, __: Tally) -> Step:
            message = self._to_dealer.for_dealer(key, rows)
            return Step([message], [self._stored], lambda replies, _: got.extend(replies))

        Pipeline(session.dealer, Job(1, CHUNK_BYTES, begin, is_setup=True), session.meter).run()
        return got[0]
