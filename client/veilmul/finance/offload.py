"""Where a workflow's heavy product runs, and what it will cost."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from veilmul.client import Client, session_of
from veilmul.core.costs import Costs
from veilmul.core.upload import upload_matrix
from veilmul.matrix import Matrix
from veilmul.support.arguments import require_flag
from veilmul.support.arrays import read_matrix
from veilmul.support.stats import Stats
from veilmul_common.arrays import Array, Floats
from veilmul_common.errors import InputError
from veilmul_common.protocol.shapes import ProductShape, bucket

Multiply = Callable[[Floats], Floats]

_BATCH_ROWS = 4096
# Below 32 MiB the allocator reuses an array's memory. Fresh pages cost more than unmasking them.
_BATCH_VALUES = 3 << 20
_PROBE_ROWS = 128
_PROBE_OUTPUTS = 512


class Watcher:
    """A listener to a job's progress. Override what you need."""

    def uploading(self, predicted_bytes: int) -> None:
        """A matrix is about to go. The bytes count both directions, its upload and its products."""

    def planned(self, rows: int) -> None:
        """The matrix is ready for so many rows."""

    def advanced(self, rows: int) -> None:
        """So many more rows are done."""

    def outrun(self) -> None:
        """By now, NumPy on this machine would have finished all of this matrix's products."""


class Offload:
    """A runner of products: on a server, or in NumPy if there is no client.

    Args:
        client: a level 3 client, or a function that gives one when it is first needed.
        public: leave the matrix (made from prices or a model) visible to the server, which saves
            32 KiB or more per row. What it multiplies is masked all the same.
    """

    def __init__(
        self,
        client: Client | Callable[[], Client] | None,
        *,
        public: bool = False,
        watcher: Watcher | None = None,
    ) -> None:
        require_flag("public", public)
        if not (client is None or isinstance(client, Client) or callable(client)):
            raise InputError(f"client= must be a Client, an Offload or None, got {client!r}")
        self._client = client
        self._public = public
        self._watcher = watcher or Watcher()
        self.predicted_bytes = 0

    @staticmethod
    def of(client: "Where") -> "Offload":
        return client if isinstance(client, Offload) else Offload(client)

    @property
    def stats(self) -> Stats | None:
        return self._client.stats if isinstance(self._client, Client) else None

    @contextlib.contextmanager
    def matrix(
        self, w: Floats, calls: Sequence[int], *, high: bool, keep: slice | Array = slice(None)
    ) -> Iterator[Multiply]:
        """`x @ w[keep].T`, for calls of so many rows each, whose features are alike in size.

        The server computes every output, so it cannot tell which are kept.
        """
        if self._client is None:
            kept = w[keep].T
            self._watcher.planned(sum(calls))
            yield lambda x: self._counted(x @ kept)
            return
        client = self._connected(self._client)
        local_seconds = _local_seconds_an_output(w) * sum(calls) * np.arange(len(w))[keep].size
        shape = ProductShape(len(w), w.shape[1], hidden=not self._public)
        costs = Costs(session_of(client).planner().choose(shape, high=high))
        predicted = costs.setup_bytes + costs.call_bytes(sum(map(bucket, calls)))
        self.predicted_bytes += predicted
        self._watcher.uploading(predicted)
        started = time.perf_counter()
        with self._uploaded(client, w, high=high) as matrix:
            lead: float | None = local_seconds - (time.perf_counter() - started)
            self._watcher.planned(sum(calls))

            def multiply(x: Floats) -> Floats:
                nonlocal lead
                started = time.perf_counter()
                y = np.asarray(matrix(x), np.float64)
                if lead is not None and (lead := lead - (time.perf_counter() - started)) < 0:
                    lead = None
                    self._watcher.outrun()
                return self._counted(y[:, keep])

            yield multiply

    def product(self, x: Floats, w: Floats) -> Floats:
        """`x @ w.T` in high precision."""
        calls = batches(len(x), w)
        with self.matrix(w, calls, high=True) as multiply:
            return np.concatenate([*map(multiply, np.split(x, np.cumsum(calls)[:-1]))])

    def _uploaded(self, client: Client, w: Floats, *, high: bool) -> Matrix:
        # No watch for lost outputs: between a job's calls, its time or its error would show.
        remote = upload_matrix(
            session_of(client), read_matrix(w), pads="auto", hide=not self._public, high=high,
            input_scale=np.ones(w.shape[1]), watch_losses=False,
        )  # fmt: skip
        return Matrix(remote, w.dtype)

    def _connected(self, given: Client | Callable[[], Client]) -> Client:
        client = self._client = given if isinstance(given, Client) else given()
        if client.level != 3:
            raise InputError(f"finance workflows need a client at level 3, not {client.level}")
        return client

    def _counted(self, y: Floats) -> Floats:
        self._watcher.advanced(len(y))
        return y


Where = Client | Offload | None


def batches(rows: int, w: Floats) -> list[int]:
    """Calls that keep memory bounded. They depend on nothing but the matrix's shape."""
    fitting = max(1, _BATCH_VALUES // max(w.shape))
    step = min(_BATCH_ROWS, 1 << (fitting.bit_length() - 1))  # a power of two needs no filler rows
    whole, rest = divmod(rows, step)
    return [step] * whole + ([rest] if rest else [])


def _local_seconds_an_output(w: Floats) -> float:
    """NumPy's time for one output of one row, from a small product."""
    corner, rows = w[:_PROBE_OUTPUTS].T, np.ones((_PROBE_ROWS, w.shape[1]))
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        rows @ corner
        seconds.append(time.perf_counter() - started)
    return min(seconds) / (_PROBE_ROWS * corner.shape[1])
