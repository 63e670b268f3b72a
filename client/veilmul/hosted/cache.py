"""Sealed copies of what was streamed, so that a model starts at once the next time.

A copy that is damaged, or cannot be written, only costs another download.
"""

import contextlib
import shutil

import numpy as np

from veilmul.hosted.contents import Contents
from veilmul.hosted.retirement import CachedVectors, can_retire
from veilmul.secret.keys import Keys
from veilmul.secret.matrices import fingerprint
from veilmul.secret.sealing import Damaged, Unsealer, seal
from veilmul.support.folders import cache_folder
from veilmul_common.arrays import Array, Fixed

_CONTENTS = "contents"


class Cache:
    """The folder of sealed files that is kept for one model's root."""

    def __init__(self, keys: Keys, root: str) -> None:
        self._keys, self._root = keys, root
        self._folder = cache_folder() / keys.pseudonym("cache", root, "").hex()

    def read_contents(self, memory: int) -> Contents | None:
        if not can_retire():
            return None
        with contextlib.suppress(Damaged, OSError), (self._folder / _CONTENTS).open("rb") as file:
            sealed, length = (
                Unsealer(file, self._keys, self._purpose(_CONTENTS)),
                np.empty(1, "<u8"),
            )
            sealed.fill(length)
            sealed.fill(manifest := np.empty(int(length[0]), np.uint8))
            contents = Contents(manifest.tobytes(), memory)
            for array in contents.arrays():
                sealed.fill(array)
            return None if self.vectors_of(contents).retired else contents
        return None

    def write_contents(self, contents: Contents) -> None:
        if not can_retire():
            return
        manifest = np.frombuffer(contents.manifest_bytes, np.uint8)
        self._write(_CONTENTS, [np.array([manifest.size], "<u8"), manifest, *contents.arrays()])

    def read_matrix(self, index: int, shape: tuple[int, int]) -> Fixed | None:
        name, integers = f"matrix.{index}", np.empty(shape, np.int32)
        with contextlib.suppress(Damaged, OSError), (self._folder / name).open("rb") as file:
            Unsealer(file, self._keys, self._purpose(name)).fill(integers)
            return integers
        return None

    def write_matrix(self, index: int, integers: Fixed) -> None:
        self._write(f"matrix.{index}", [integers])

    def vectors_of(self, contents: Contents) -> CachedVectors:
        return CachedVectors(fingerprint(contents.secrets), self._discard)

    def _discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, name: str, arrays: list[Array]) -> None:
        with contextlib.suppress(OSError):
            seal(self._folder / name, self._keys, self._purpose(name), arrays)

    def _purpose(self, name: str) -> str:
        return f"{name} of {self._root}"
