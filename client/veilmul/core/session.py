"""What a client and its matrices share, and how all of it ends."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeVar

from veilmul.core.planner import SchemePlanner
from veilmul.core.resources import Resources
from veilmul.core.results import ResultMemory
from veilmul.core.scheme import Scheme
from veilmul.net import retries
from veilmul.net.channel import Endpoint
from veilmul.net.forks import FORK_ADVICE
from veilmul.net.link import Link
from veilmul.net.stored import StoredMatrix, UploadedMatrix
from veilmul.secret.keys import Keys
from veilmul.secret.masking import Mask, mask_at
from veilmul.secret.pads.catalog import SOURCES
from veilmul.secret.pads.source import NoPads
from veilmul.support.budget import MemoryBudget
from veilmul.support.stats import Meter
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.errors import IntegrityError, VeilmulError
from veilmul_common.protocol.shapes import ProductShape

_Result = TypeVar("_Result")


class SecretHolder(Protocol):
    """Something that holds secrets for as long as its session is open."""

    def discard(self) -> None:
        """Drop every secret held."""


class SharedSecrets(Protocol):
    """Secrets that are stored, and so outlive a session and may serve several at once."""

    @property
    def name(self) -> str: ...

    @property
    def retired(self) -> bool: ...

    def retire(self) -> None:
        """Make sure that no client uses them again."""


@dataclass(frozen=True)
class SessionOptions:
    """The arguments of `connect`, once they have been checked."""

    server: Endpoint
    dealer: Endpoint | None
    level: int
    keys: Keys
    priority: pb.Priority
    timeout: float
    memory: int


class Session:
    """The state behind one `Client`: its links, its memory and its counters.

    All work with a server is done within `guarded`, so that one failed check ends it for everybody.
    """

    def __init__(self, options: SessionOptions) -> None:
        self.options = options
        self.budget = MemoryBudget(options.memory)
        self.results = ResultMemory(options.memory)
        self.meter = Meter()
        self._sources = [kind(self.budget) for kind in (SOURCES if self.level >= 2 else (NoPads,))]
        self._holders: weakref.WeakSet[SecretHolder] = weakref.WeakSet()
        self._shared: dict[
            str, SharedSecrets
        ] = {}  # replaced and never changed, so it needs no lock
        self._setup_lock = threading.RLock()
        self._resources = Resources()
        self._end = weakref.finalize(self, self._resources.end)
        try:
            self.link = self.open_link(options.server, self._resources.halt)
            self.dealer = (
                self.open_link(options.dealer, self._resources.halt) if options.dealer else None
            )
        except BaseException:
            self.close()
            raise

    @property
    def level(self) -> int:
        return self.options.level

    @property
    def closed(self) -> bool:
        return not self._end.alive

    @property
    def owns_server(self) -> bool:
        """Whether the server was started for this session, and ends with it."""
        return self._resources.stop_server is not None

    def own_server(self, stop: Callable[[], object]) -> None:
        self._resources.stop_server = stop

    def hides(self, hide: bool) -> bool:
        """Whether a matrix with that `hide=` is encrypted."""
        return bool(hide) and self.level == 3

    def new_mask(self, scheme: Scheme) -> Mask:
        return mask_at(self.level, self.options.keys, scheme.params, scheme.shape.outputs)

    def planner(self) -> SchemePlanner:
        return SchemePlanner(self._sources, self.budget, has_dealer=self.dealer is not None)

    @contextlib.contextmanager
    def setting_up(self, shape: ProductShape, pads: str, *, high: bool = False) -> Iterator[Scheme]:
        """Choose a scheme and free its memory. One at a time, so that the choice stays true."""
        with self.guarded(), self._setup_lock:
            planner = self.planner()
            scheme = planner.choose(shape, pads, high=high)
            needed = self.budget.beside_hints - planner.left
            for prepared_too in (False, True):
                self.budget.make_room(needed, prepared_too=prepared_too)
            yield scheme

    def refuse_if_closed(self) -> None:
        if self._resources.forked:
            raise VeilmulError(f"a client cannot cross a fork: {FORK_ADVICE}")
        if failure := self._resources.failure:
            raise IntegrityError(f"the client was closed because {failure}")
        if self.closed:
            raise VeilmulError("the client is closed")

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Around all work with a server: one failed check ends the session, for every thread."""
        self.refuse_if_closed()
        try:
            if any(shared.retired for shared in self._shared.values()):
                raise IntegrityError("a check failed in another client with the same check vectors")
            yield
        except IntegrityError as error:
            self.end_after(error)
            raise
        except VeilmulError:
            self.refuse_if_closed()
            raise
        self.refuse_if_closed()

    def end_after(self, failed_check: IntegrityError) -> None:
        self._resources.halt(failed_check)
        for shared in self._shared.values():
            shared.retire()
        self.close()

    def depend_on(self, shared: SharedSecrets) -> None:
        """From now on, a failed check in any client that uses them is one in this client too."""
        with self._setup_lock:
            self._shared = self._shared | {shared.name: shared}

    def discard_at_close(self, holder: SecretHolder) -> None:
        self._holders.add(holder)

    def in_background(self, work: Callable[[], _Result]) -> Future[_Result]:
        def guarded_work() -> _Result:
            with self.guarded():
                return work()

        return self._resources.background.submit(guarded_work)

    def store(self, matrix: UploadedMatrix, *, at_dealer_too: bool) -> None:
        self._resources.uploads.add(matrix)
        for link in self._resources.links if at_dealer_too else [self.link]:
            retries.upload(link, matrix, self.meter)

    def release(self, matrices: list[StoredMatrix]) -> None:
        """Free those that the client uploaded, here and on the servers."""
        if not self._resources.forked and not self.closed:
            self._resources.release([m for m in matrices if isinstance(m, UploadedMatrix)])

    def release_when_forgotten(
        self, owner: object, matrices: list[StoredMatrix]
    ) -> Callable[[], None]:
        """Returns a function that releases them at once instead."""
        session = weakref.ref(self)

        def release() -> None:
            if living := session():
                living.release(matrices)

        # The collector may run in a thread that holds a gRPC lock, so it only leaves a note.
        note = weakref.finalize(owner, self._resources.background.submit, release)
        note.atexit = False
        return lambda: release() if note.detach() else None

    def close(self) -> None:
        self._end()
        self.results.close()
        for holder in list(self._holders):
            holder.discard()

    def open_link(
        self, endpoint: Endpoint, on_failed_check: Callable[[IntegrityError], None]
    ) -> Link:
        link = Link(endpoint, self.options.timeout, on_failed_check)
        self._resources.links.append(link)
        return link
