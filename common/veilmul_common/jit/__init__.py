"""How Numba compiles Veilmul's kernels: the inner loops that NumPy would be too slow for."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.extending import intrinsic

from veilmul_common.jit.caching import compile_cached

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile on first use and cache on disk. No GIL, and no fast-math: bits must not vary."""
    return cast(_Function, compile_cached(function, nogil=True, error_model="numpy"))


def inlined(function: _Function) -> _Function:
    """A step of a kernel's inner loop, which becomes part of whatever calls it."""
    return cast(_Function, numba.njit(error_model="numpy", forceinline=True)(function))


def _wide_vectors(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        # llvmlite's own `add` knows only the attributes that have no value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return numba.void(), emit


wide_vectors: Callable[[], None] = intrinsic(_wide_vectors)
"""Let the calling kernel's loops use all of AVX-512. On Intel CPUs, LLVM would use half."""
