"""How Numba compiles Veilmul's kernels, and the array types that they take."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint64]  # unsigned, because only unsigned overflow is defined to wrap
Fixed = NDArray[np.int32]
Floats = NDArray[np.float64]
Array = NDArray[Any]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile on first use and cache on disk. No GIL, and no fast-math: bits must not vary."""
    return cast(_Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))
