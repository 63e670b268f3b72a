"""The requests that pad sources make: for a hint, and to a dealer."""

import dataclasses
from collections.abc import Callable

import numpy as np

from veilmul.core.scheme import Scheme
from veilmul.core.session import Session
from veilmul.net.pipeline import Job, Pipeline, Step, chunk_rows
from veilmul.net.requests import Requests
from veilmul.net.stored import StoredMatrix
from veilmul.support.stats import Tally
from veilmul_common.arrays import Bytes, Words
from veilmul_common.protocol.wire import CHUNK_BYTES


class SessionPadServers:
    """The `PadServers` of one stored matrix, reached over a session's links."""

    def __init__(self, session: Session, scheme: Scheme, stored: StoredMatrix) -> None:
        self._session, self._shape, self._stored = session, scheme.shape, stored
        self._params = scheme.params
        self._to_dealer = Requests(stored, scheme.shape, scheme.params, session.options.priority)

    def multiply_words(
        self,
        rows: int,
        write: Callable[[Words, int], None],
        read: Callable[[Words, int, Bytes], None],
    ) -> None:
        session, shape = self._session, self._shape
        full_width = dataclasses.replace(self._params, reply_bytes=8)
        requests = Requests(self._stored, shape, full_width, session.options.priority)
        row_bytes = 8 * max(shape.inputs, shape.reply_words)
        step = min(chunk_rows(rows, row_bytes), rows)  # both are powers of two

        def begin(index: int, _: Tally) -> Step:
            message, values = requests.for_server(step)
            sent, first_row = values.view(np.uint64), index * step
            write(sent, first_row)

            def finish(replies: list[Bytes], _: Tally) -> None:
                read(sent, first_row, replies[0])

            return Step([message], [self._stored], finish)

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
