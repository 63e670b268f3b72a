"""placement="fastest": each call goes to whichever side was measured to be quicker at its size."""

import bisect
from collections.abc import Callable

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from veilmul.core.costs import Costs, Speeds
from veilmul.core.remote import RemoteMatrix
from veilmul.core.scheme import Scheme
from veilmul.offload.batches import current_batch
from veilmul.offload.speeds import best_time, remote_time

_ROWS = (1, 16, 256)
_MARGIN = 1.15  # the server must win by more than the timings scatter


def may_win(speeds: Speeds, scheme: Scheme, sent_rows: Callable[[int], int]) -> bool:
    """A generous first look, which saves uploading layers that have no chance."""
    costs, weights = Costs(scheme), scheme.shape.weights
    return any(
        costs.call_seconds(sent_rows(rows), speeds) < speeds.local_seconds(rows, weights)
        for rows in _ROWS
    )


class Race:
    """A choice between the server and the client for one layer, made by timing both.

    Called with an input, it gives the local product if that is the quicker way, or else None.
    """

    def __init__(self, remote: RemoteMatrix, matrix: Tensor) -> None:
        self._sent_rows = remote.sent_rows
        self._matrix = matrix.clone()
        self._remote = [remote_time(remote, rows, pads_ready=False) for rows in _ROWS]
        batches = [matrix.new_ones(rows, matrix.shape[1]) for rows in _ROWS]
        self._local = [best_time(lambda x=x: F.linear(x, matrix)) for x in batches]  # type: ignore[misc]

    @property
    def ever_remote(self) -> bool:
        return any(self._prefers_remote(self._sent_rows(rows)) for rows in _ROWS)

    def __call__(self, x: Tensor) -> Tensor | None:
        if self._prefers_remote(self._sent_rows(x.shape[:-1].numel(), current_batch(x))):
            return None
        return F.linear(x, self._matrix.to(x))

    def _prefers_remote(self, sent: int) -> bool:
        # The server sees the choice, so it rests on the fewest rows that look like these.
        fewest = bisect.bisect_left(range(sent), sent, key=self._sent_rows)
        remote, local = (np.interp(fewest, _ROWS, times) for times in (self._remote, self._local))
        return bool(_MARGIN * remote < local)
