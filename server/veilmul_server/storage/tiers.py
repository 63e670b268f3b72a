"""Where a matrix's bytes are kept: in host memory while there is room, and then on disk."""

import math
import os
import resource
import tempfile
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from veilmul_common.arrays import Bytes
from veilmul_common.sizes import size_text
from veilmul_server.errors import OverQuota

_LEAST_CHARGE = 4096  # so that a quota also bounds the number of matrices
_SMALLEST_MOVED = 1 << 20  # a smaller matrix frees too little to be worth a file


@dataclass(frozen=True)
class Budgets:
    """The bytes that matrices may take on the device, in host memory and on disk."""

    device: int
    host: int
    disk: int
    folder: Path | None = None


@dataclass(eq=False)
class Entry:
    """One stored matrix, and where its bytes are."""

    tenant: str
    shape: tuple[int, ...]
    matrix: Bytes = field(default_factory=lambda: np.empty(0, np.uint8))
    digest: bytes = b""  # empty until the upload is whole
    holders: int = 1
    last_used: float = field(default_factory=time.monotonic)
    on_disk: bool = False
    forgotten: bool = False
    loading: threading.Lock = field(default_factory=threading.Lock)

    @property
    def charge(self) -> int:
        return max(math.prod(self.shape), _LEAST_CHARGE)


class Tiers:
    """The accounts of host memory and disk.

    The caller locks them; only `allocate` is slow, and it needs no lock.
    """

    def __init__(self, budgets: Budgets) -> None:
        self._budgets = budgets
        self.host = self.disk = self._files = 0
        # Each file takes a descriptor, and connections need the other half.
        self._most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2

    def place(self, entry: Entry, oldest_first: Iterable[Entry]) -> list[Entry]:
        """Book room for `entry`. Returns those booked to go to disk, to leave it host memory."""
        excess, moving = self.host + entry.charge - self._budgets.host, []
        for other in oldest_first:
            if excess <= 0:
                break
            if not other.on_disk and other.charge >= _SMALLEST_MOVED:
                moving.append(other)
                excess -= other.charge
        if excess > 0 or not self._fit_on_disk(moving):
            if not self._fit_on_disk([entry]):
                raise OverQuota(
                    f"the server has no room to store another {size_text(entry.charge)}"
                )
            entry.on_disk, moving = True, []
        self.book(entry, +1)
        for other in moving:
            self.rebook(other, on_disk=True)
        return moving

    def book(self, entry: Entry, sign: int) -> None:
        if entry.on_disk:
            self.disk += sign * entry.charge
            self._files += sign
        else:
            self.host += sign * entry.charge

    def rebook(self, entry: Entry, *, on_disk: bool) -> None:
        self.book(entry, -1)
        entry.on_disk = on_disk
        self.book(entry, +1)

    def allocate(self, entry: Entry) -> Bytes:
        """On disk, an array in a nameless file, which a crash cannot leave behind."""
        if not entry.on_disk:
            return np.empty(entry.shape, np.uint8)
        try:
            with tempfile.TemporaryFile(dir=self._budgets.folder) as file:
                # Claimed now: on a full disk, writing to a mapped hole kills the process.
                os.posix_fallocate(file.fileno(), 0, math.prod(entry.shape))
                return np.memmap(file, np.uint8, "r+", shape=entry.shape)
        except OSError as error:
            raise OverQuota(f"the server cannot store the matrix: {error.strerror}") from None

    def _fit_on_disk(self, entries: list[Entry]) -> bool:
        size = self.disk + sum(entry.charge for entry in entries)
        return size <= self._budgets.disk and self._files + len(entries) <= self._most_files
