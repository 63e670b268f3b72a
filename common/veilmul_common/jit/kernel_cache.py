"""Veilmul's cache of compiled kernels. All use of Numba's private cache classes is in this file.

Numba's own cache raises for ever on a damaged index, ignores a folder that it cannot write to, and
imports its whole compiler before it loads anything, which doubles a short program's time.

Importing this raises ImportError if those classes are no longer what it expects.
"""

import hashlib
import inspect
import pickle
import sys
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from veilmul_common.jit.entries import read_entry, write_entry

_VERSIONS = sys.version, numba.__version__, llvmlite.__version__, np.__version__


class KernelCache(NullCache):
    """One kernel's compiled forms, valid for as long as the digest of its sources is the same."""

    def __init__(self, function: Any, sources: str) -> None:
        self._kernel = f"{function.__module__}.{function.__qualname__}"
        self._sources = sources

    def load_overload(self, signature: Any, context: Any) -> Any:
        content = read_entry(self._entry_name(signature, context), self._sources)
        if content is None:
            return None
        rtsys.initialize(context)  # all that compiled code needs
        # The callees' environments serve only calls back into Python, which no kernel makes.
        # Loading them would import each callee's module.
        return CompileResult._rebuild(context, *pickle.loads(content), referenced_envs=())

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not compiled.library.has_dynamic_globals:  # such addresses hold for this process only
            *needed, _referenced_envs = compiled._reduce()
            name = self._entry_name(signature, compiled.target_context)
            write_entry(name, self._sources, dumps(needed))

    def _entry_name(self, signature: Any, context: Any) -> str:
        cpu = context.codegen().magic_tuple()
        form = hashlib.sha256(repr((signature, cpu, _VERSIONS)).encode()).hexdigest()
        return f"{self._kernel}-{form[:20]}.kernel"


def attach_cache(dispatcher: Any, sources: str) -> None:
    dispatcher._cache = KernelCache(dispatcher.py_func, sources)


def _is_the_numba_we_know() -> bool:
    def parameters(function: Any) -> list[str]:
        return list(inspect.signature(function).parameters)

    try:
        dispatcher = numba.njit(lambda: None)
        return (
            type(dispatcher._cache) is NullCache
            and parameters(NullCache.load_overload) == ["self", "sig", "target_context"]
            and parameters(NullCache.save_overload) == ["self", "sig", "cres"]
            and parameters(CompileResult._reduce) == ["self"]
            and parameters(CompileResult._rebuild)[-1] == "referenced_envs"
            and parameters(rtsys.initialize) == ["ctx"]
            and parameters(dispatcher.targetctx.codegen().magic_tuple) == []
        )
    except AttributeError:
        return False


if not _is_the_numba_we_know():
    raise ImportError("Numba's private cache classes have changed")
