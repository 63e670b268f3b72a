"""What a client and its matrices share, and how all of it ends."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

from veilmul.net import pipeline
from veilmul.net.link import Link
from veilmul.net.stored import StoredMatrix
from veilmul.secret.budget import Budget
from veilmul.secret.lattice import PublicPolynomials
from veilmul.stats import Meter
from veilmul_common import veilmul_pb2 as pb
from veilmul_common import wire
from veilmul_common.errors import IntegrityError, VeilmulError
from veilmul_common.jit import Bytes
from veilmul_common.params import Params

_RELEASE_SECONDS = 2  # a courtesy: the server expires what nobody uses


class Holder(Protocol):
    def discard(self) -> None:
        """Drop every secret held."""


class Session:
    def __init__(self, link: Link, level: int, alpha: int, priority: pb.Priority, memory: int):
        self.link = link
        self.level = level
        self.alpha = alpha
        self.budget = Budget(memory)
        self.public = PublicPolynomials(self.budget)
        self.meter = Meter()
        self.holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self.setup_lock = threading.RLock()  # makes a look at the budget hold until it is charged
        self._priority = priority
        self._process = os.getpid()
        self._failure: str | None = None
        self._stored: set[StoredMatrix] = set()
        self._cleanups: list[Callable[[], object]] = []
        self._end = weakref.finalize(self, _end, self._process, link, self._stored, self._cleanups)

    @property
    def closed(self) -> bool:
        return not self._end.alive

    def at_close(self, cleanup: Callable[[], object]) -> None:
        self._cleanups.append(cleanup)

    def refuse_if_closed(self) -> None:
        if os.getpid() != self._process:
            raise VeilmulError("a client cannot cross a fork: connect again in the new process")
        if self._failure:
            raise IntegrityError(f"the client was closed because {self._failure}")
        if self.closed:
            raise VeilmulError("the client is closed")

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Around all work with the server: one failed check ends the session, for every thread."""
        self.refuse_if_closed()
        try:
            yield
        except IntegrityError as error:
            self._failure = self._failure or str(error)
            self.close()
            raise
        except VeilmulError:
            self.refuse_if_closed()
            raise
        self.refuse_if_closed()

    def request(self, matrix: StoredMatrix, values: Bytes, rows: int, params: Params) -> bytes:
        product = pb.Product(
            matrix=matrix.id,
            rows=rows,
            word_bytes=params.word_bytes,
            reply_bytes=params.reply_bytes,
            priority=self._priority,
        )
        return wire.frame(values, pb.Request(product=product))

    def run(self, job: pipeline.Job) -> None:
        pipeline.run(self.link, job, self.meter)

    def store(self, matrix: StoredMatrix) -> None:
        self._stored.add(matrix)
        pipeline.upload(self.link, matrix, self.meter)

    def release(self, matrices: list[StoredMatrix]) -> None:
        if os.getpid() == self._process and not self.closed:
            self._stored.difference_update(matrices)
            _release(self.link, matrices)

    def close(self) -> None:
        self._end()
        for holder in list(self.holders):
            holder.discard()


def _end(
    process: int, link: Link, stored: set[StoredMatrix], cleanups: list[Callable[[], object]]
) -> None:
    if os.getpid() != process:  # the link and the server belong to the parent
        return
    matrices = list(stored)
    _tell_server(link, matrices)
    link.close()
    for matrix in matrices:
        matrix.close()
    for cleanup in cleanups:
        cleanup()


def _release(link: Link, matrices: list[StoredMatrix]) -> None:
    _tell_server(link, matrices)
    for matrix in matrices:
        matrix.close()


def _tell_server(link: Link, matrices: list[StoredMatrix]) -> None:
    request = pb.ReleaseRequest(matrices=[matrix.id for matrix in matrices if matrix.uploads])
    if request.matrices:
        # ValueError is gRPC's word for a channel that another thread has just closed.
        with contextlib.suppress(VeilmulError, ValueError):
            link.call("Release", request, pb.Released, min(link.timeout, _RELEASE_SECONDS))
