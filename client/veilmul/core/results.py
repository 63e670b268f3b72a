"""Memory for results. A large one that the caller has let go of holds the next of its size."""

import numpy as np
from numpy.typing import DTypeLike

from veilmul.support.lending import BlockLender
from veilmul_common.arrays import Array

_SMALLEST_KEPT_BYTES = 8 << 20  # malloc reuses smaller ones by itself
_SHARE_OF_MEMORY = 8


class ResultMemory:
    """Where a client's results are allocated."""

    def __init__(self, memory: int) -> None:
        self._largest_kept = memory // _SHARE_OF_MEMORY
        self._spares = BlockLender(1)

    def empty(self, rows: int, outputs: int, dtype: DTypeLike) -> Array:
        nbytes, spares = rows * outputs * np.dtype(dtype).itemsize, self._spares
        if nbytes < _SMALLEST_KEPT_BYTES:
            return np.empty((rows, outputs), dtype)
        block = spares.take(nbytes)
        if block is None:
            block = np.empty(nbytes, np.uint8)
        lent = spares.lend(block, wanted_back=nbytes <= self._largest_kept)
        return lent.view(dtype).reshape(rows, outputs)

    def close(self) -> None:
        """Free what is kept. ResultMemory that are still in use will be freed, not kept."""
        self._spares = BlockLender(0)
