"""What a client and its matrices share, and how all of it ends."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from veilmul.net import pipeline
from veilmul.net.forks import FORK_ADVICE
from veilmul.net.link import Link
from veilmul.net.stored import Stored, StoredMatrix
from veilmul.parallel import Errands
from veilmul.results import Results
from veilmul.scheme import PadChoice, Room, Scheme
from veilmul.secret.budget import Budget
from veilmul.secret.keys import Keys
from veilmul.secret.lattice import PublicPolynomials
from veilmul.stats import Meter
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.errors import IntegrityError, VeilmulError
from veilmul_common.wire import SERVICE

_RELEASE_SECONDS = 2  # a courtesy: the server expires what nobody uses

_Result = TypeVar("_Result")


class Holder(Protocol):
    def discard(self) -> None:
        """Drop every secret held."""


@dataclass
class _Resources:
    """What must be let go, also when a session is forgotten rather than closed."""

    links: list[Link]
    process: int = field(default_factory=os.getpid)
    stored: set[StoredMatrix] = field(default_factory=set)
    errands: Errands = field(default_factory=Errands)
    cleanups: list[Callable[[], object]] = field(default_factory=list)

    def tell_servers(self, matrices: list[StoredMatrix]) -> None:
        for link in self.links:
            if ids := [matrix.id for matrix in matrices if matrix.uploads[link]]:
                request, timeout = (
                    pb.ReleaseRequest(matrices=ids),
                    min(link.timeout, _RELEASE_SECONDS),
                )
                with contextlib.suppress(VeilmulError):
                    link.call(f"{SERVICE}/Release", request, timeout)

    def end(self) -> None:
        if os.getpid() != self.process:  # the links and the server belong to the parent
            return
        self.errands.stop()
        matrices = list(self.stored)
        self.tell_servers(matrices)
        for link in self.links:
            link.close()
        for matrix in matrices:
            matrix.close()
        for cleanup in self.cleanups:
            cleanup()


class Session:
    def __init__(self, link: Link, level: int, keys: Keys, priority: pb.Priority, memory: int):
        self.link = link
        self.dealer: Link | None = None
        self.level = level
        self.keys = keys
        self.alpha = keys.alpha if level >= 2 else 1
        self.priority = priority
        self.budget = Budget(memory)
        self.public = PublicPolynomials(self.budget)
        self.meter = Meter()
        self.results = Results(memory)
        self.holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self.on_failure: list[Callable[[], object]] = []
        self.embedded = False
        self.costs: Any = None  # the link and the server as `offload.costs` measured them
        self._setup_lock = threading.RLock()
        self._failure: str | None = None
        self._resources = _Resources([link])
        self._end = weakref.finalize(self, self._resources.end)

    @property
    def closed(self) -> bool:
        return not self._end.alive

    def add_dealer(self, dealer: Link) -> None:
        self.dealer = dealer
        self._resources.links.append(dealer)

    def at_close(self, cleanup: Callable[[], object]) -> None:
        self._resources.cleanups.append(cleanup)

    def refuse_if_closed(self) -> None:
        if os.getpid() != self._resources.process:
            raise VeilmulError(f"a client cannot cross a fork: {FORK_ADVICE}")
        if self._failure:
            raise IntegrityError(f"the client was closed because {self._failure}")
        if self.closed:
            raise VeilmulError("the client is closed")

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Around all work with a server: one failed check ends the session, for every thread."""
        self.refuse_if_closed()
        try:
            yield
        except IntegrityError as error:
            self._failure = self._failure or str(error)
            for forget in self.on_failure:
                forget()
            self.close()
            raise
        except VeilmulError:
            self.refuse_if_closed()
            raise
        self.refuse_if_closed()

    def room(self) -> Room:
        budget, has_dealer = self.budget, self.dealer is not None
        return Room(self.level, has_dealer, budget.limit, budget.beside_hints, self.public.inputs)

    @contextlib.contextmanager
    def setting_up(
        self, outputs: int, inputs: int, pads: PadChoice, **options: Any
    ) -> Iterator[Scheme]:
        """Choose a scheme and free its memory. One at a time, so that the choice stays true."""
        with self.guarded(), self._setup_lock:
            room = self.room()
            scheme = room.choose(outputs, inputs, pads, **options)
            for prepared_too in (False, True):
                self.budget.make_room(
                    self.budget.beside_hints - room.left, prepared_too=prepared_too
                )
            yield scheme

    def in_background(self, work: Callable[[], _Result]) -> Future[_Result]:
        def guarded_work() -> _Result:
            with self.guarded():
                return work()

        return self._resources.errands.submit(guarded_work)

    def run(self, job: pipeline.Job, link: Link | None = None) -> None:
        pipeline.run(link or self.link, job, self.meter)

    def store(self, matrix: StoredMatrix, *, at_dealer_too: bool) -> None:
        self._resources.stored.add(matrix)
        for link in self._resources.links if at_dealer_too else [self.link]:
            pipeline.upload(link, matrix, self.meter)

    def release(self, matrices: list[Stored]) -> None:
        own = [matrix for matrix in matrices if isinstance(matrix, StoredMatrix)]
        if os.getpid() == self._resources.process and not self.closed:
            self._resources.stored.difference_update(own)
            self._resources.tell_servers(own)
            for matrix in own:
                matrix.close()

    def release_when_forgotten(self, owner: object, matrices: list[Stored]) -> Callable[[], None]:
        """Returns a function that releases them at once instead."""
        # The collector may run in a thread that holds a gRPC lock, so it only leaves a note.
        errands, session = self._resources.errands, weakref.ref(self)

        def release() -> None:
            if living := session():
                living.release(matrices)

        note = weakref.finalize(owner, errands.submit, release)
        note.atexit = False
        return lambda: release() if note.detach() else None

    def close(self) -> None:
        self._end()
        self.results.close()
        for holder in list(self.holders):
            holder.discard()
