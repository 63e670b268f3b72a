"""Retiring a model's cached check vectors after a failed check, for every client that has them.

Deleting the cache is not enough: another client may have read it already, and deleting can fail.
So an empty file names the retired vectors, and clients look for it before each call.
"""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from veilmul.support.folders import cache_folder, config_folder
from veilmul_common.files import creating_once

_in_this_process: set[str] = set()  # holds even if no file could be written


class CachedVectors:
    """One set of check vectors, as a session's `SharedSecrets`."""

    def __init__(self, name: str, discard_cache: Callable[[], None]) -> None:
        self.name = name
        self._discard_cache = discard_cache
        self._markers = [folder / name for folder in _folders()]

    @property
    def retired(self) -> bool:
        # os.access is several times quicker than Path.exists, and this is asked for each product.
        return self.name in _in_this_process or any(os.access(m, os.F_OK) for m in self._markers)

    def retire(self) -> None:
        _in_this_process.add(self.name)
        for marker in self._markers:
            with contextlib.suppress(OSError):
                marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with creating_once(marker) as draft:
                    draft.touch()
        self._discard_cache()


def can_retire() -> bool:
    """Whether a failed check could be recorded. If not, check vectors must not be shared."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return True
    return False


def _folders() -> tuple[Path, Path]:
    """Two, since either may be read-only, and the cache folder may be emptied at any time."""
    return config_folder() / "retired", cache_folder() / "retired"
