"""Giving each kernel a cache that never serves code from other sources than those installed."""

from typing import Any

import numba

from veilmul_common.jit.sources import source_digest

try:
    from veilmul_common.jit import kernel_cache
except ImportError:
    kernel_cache = None  # type: ignore[assignment]


def compile_cached(function: Any, **options: Any) -> Any:
    """`numba.njit(function)`, with the best cache that can be had."""
    try:
        # Now, and not at the first call: by then an upgrade may have replaced the files.
        sources = source_digest(function.__module__)
    except OSError:  # installed without its sources, so nothing could tell a stale entry
        return numba.njit(**options)(function)
    if kernel_cache is None:
        return _with_public_cache(function, sources, options)
    dispatcher = numba.njit(**options)(function)
    kernel_cache.attach_cache(dispatcher, sources)
    return dispatcher


def _with_public_cache(function: Any, sources: str, options: dict[str, Any]) -> Any:
    # Numba names its cache files after the function, so other sources get other files.
    function.__qualname__ += f"_{sources[:16]}"
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # it has nowhere to write
        return numba.njit(**options)(function)
