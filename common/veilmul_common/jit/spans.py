"""Walking along a row in short spans, while later ones are already on their way from memory."""

import numpy as np

from veilmul_common.arrays import Array
from veilmul_common.jit import inlined
from veilmul_common.jit.lanes import LINE_BYTES, prefetch_line

SPAN, AHEAD = 128, 512  # values


@inlined
def span(start: int, count: int) -> range:
    return range(np.uint64(start), np.uint64(min(start + SPAN, count)))  # unsigned vectorises


@inlined
def prefetch_span(array: Array, start: int, value_bytes: int) -> None:
    """Have a span of values on its way from memory. The CPU by itself looks too little ahead."""
    for line in range(SPAN * value_bytes // LINE_BYTES):
        prefetch_line(array, start * value_bytes // LINE_BYTES + line)
