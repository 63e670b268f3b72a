"""The files that hold compiled kernels. One that is stale, damaged or unreadable is a miss."""

import contextlib
import functools
import hashlib
from pathlib import Path

import numba
import platformdirs

from veilmul_common.files import replacing

_IN_TREE = Path(__file__).parent / "__pycache__"
_CHECKSUM_BYTES = 32


def read_entry(name: str, sources: str) -> bytes | None:
    """What `write_entry` stored under this name, if that was for the same digest of sources."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            stored = (folder / name).read_bytes()
            checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if checksum == _checksum(name, sources, content):
                return content
    return None


def write_entry(name: str, sources: str, content: bytes) -> None:
    """Store it in the first folder that takes it. If none does, the next process compiles again."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name) as draft:
                draft.write_bytes(_checksum(name, sources, content) + content)
            return


@functools.cache
def _folders() -> list[Path]:
    """NUMBA_CACHE_DIR if it is set. Otherwise beside the code, and then the user's cache."""
    # A folder for each install, or two releases would keep overwriting each other's entries.
    install = hashlib.sha256(bytes(_IN_TREE)).hexdigest()[:16]
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, f"veilmul-{install}")]
    return [_IN_TREE, platformdirs.user_cache_path("veilmul-kernels") / install]


def _checksum(name: str, sources: str, content: bytes) -> bytes:
    return hashlib.sha256(f"{name} {sources} ".encode() + content).digest()
