"""Running kernels, which release the GIL, on all cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba

CORES: int = numba.config.NUMBA_NUM_THREADS  # follows CPU affinity and NUMBA_NUM_THREADS


def share_out(work: Callable[[range], None], count: int, *, grain: int = 1) -> None:
    """Call `work` on slices of `range(count)`, using a thread for at least `grain` items."""
    threads = min(CORES, count // grain)
    if threads <= 1:
        work(range(count))
        return
    shares = [range(count * i // threads, count * (i + 1) // threads) for i in range(threads)]
    # No standing pool: its threads would not survive a fork.
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(work, shares[1:])
        work(shares[0])
        list(others)
