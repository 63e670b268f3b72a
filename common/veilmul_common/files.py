"""Writing a file so that it appears whole or not at all, and then outlasts a power cut."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

_OWNER_ONLY = 0o600


@contextlib.contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Gives a draft to write, which takes the place of `path` only when it is complete.

    A file that is replaced keeps its permissions. A new one is for its owner only if `private`.
    """
    with _draft_of(path) as draft:
        yield draft
        _sync_file(draft)
        if path.exists():
            draft.chmod(stat.S_IMODE(path.stat().st_mode))
        elif private:
            draft.chmod(_OWNER_ONLY)
        draft.replace(path)


@contextlib.contextmanager
def creating_once(path: Path) -> Iterator[Path]:
    """As `replacing` for a private file, but one that is there by then is left as it is."""
    with _draft_of(path) as draft:
        yield draft
        _sync_file(draft)
        draft.chmod(_OWNER_ONLY)
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)  # unlike a rename, it never replaces


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """As `replacing`, for a folder of files. Whoever has the old files open can still read them."""
    with _draft_of(path) as draft:
        draft.mkdir()
        yield draft
        for file in draft.iterdir():
            _sync_file(file)
        _sync_folder(draft)
        if path.exists():
            path.rename(draft.with_name(f"{draft.name}.old"))  # goes with the drafts' folder
        draft.rename(path)


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """A path in a hidden folder that only its owner can enter, on the same disk as `path`."""
    with tempfile.TemporaryDirectory(prefix=".veilmul-", dir=path.parent) as drafts:
        yield Path(drafts, path.name)
    _sync_folder(path.parent)


def _sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    """Make a rename durable. Windows, some network disks and unreadable folders do not allow it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
