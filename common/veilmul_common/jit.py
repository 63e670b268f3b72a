"""How Numba compiles Veilmul's kernels, and the array types that they take."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint64]  # unsigned, because only unsigned overflow is defined to wrap
Fixed = NDArray[np.int32]
Floats = NDArray[np.float64]
Array = NDArray[Any]

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _KernelEntries(CompileResultCacheImpl):  # type: ignore[misc]
    def reduce(self, compiled: Any) -> Any:
        # Callees' environments serve only calls back into Python, which no kernel makes. Loading
        # them would import each callee's module.
        *needed, _callee_environments = super().reduce(compiled)
        return *needed, ()


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Numba's own cache first imports its whole compiler, which doubles a short program's time."""

    _impl_class = _KernelEntries

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # all that compiled code needs
        return self._load_overload(signature, context)


def kernel(function: _Function) -> _Function:
    """Compile on first use and cache on disk. No GIL, and no fast-math: bits must not vary."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    # With nowhere to write, as in a read-only container, each process compiles for itself.
    with contextlib.suppress(RuntimeError):
        compiled._cache = _QuickCache(function)
    return cast(_Function, compiled)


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
