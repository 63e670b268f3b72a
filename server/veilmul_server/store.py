"""Stored matrices. Each lives in host memory or on disk, with a copy on the device while hot."""

import math
import os
import tempfile
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from veilmul_common.jit import Bytes
from veilmul_common.sizes import size_text
from veilmul_server.engine import Engine, Operand
from veilmul_server.errors import OverQuota
from veilmul_server.tenants import Tenant

_LEAST_CHARGE = 4096  # so that a quota also bounds the number of matrices
_SMALLEST_ON_DISK = 1 << 20  # each file takes a descriptor


@dataclass(frozen=True)
class Budgets:
    device: int
    host: int
    disk: int
    folder: Path | None = None


@dataclass(eq=False)
class Entry:
    tenant: str
    matrix: Bytes
    digest: bytes = b""
    holders: int = 1
    last_used: float = field(default_factory=time.monotonic)

    @property
    def charge(self) -> int:
        return max(self.matrix.nbytes, _LEAST_CHARGE)

    @property
    def on_disk(self) -> bool:
        return isinstance(self.matrix, np.memmap)


class Store:
    """Tenants share nothing, not even equal matrices: a quicker upload would betray the other's."""

    def __init__(self, engine: Engine, budgets: Budgets) -> None:
        self._engine = engine
        self._budgets = budgets
        self._lock = threading.Lock()  # never held during slow work: every product takes it
        self._placing = threading.Lock()
        self._entries: set[Entry] = set()
        self._by_digest: dict[tuple[str, bytes], Entry] = {}
        self._hosted: dict[bytes, Entry] = {}
        self._hot: OrderedDict[Entry, Operand] = OrderedDict()

    def reserve(self, tenant: Tenant, shape: tuple[int, int, int]) -> Entry:
        """Room for an upload, or a refusal before anything is allocated."""
        size = math.prod(shape)
        with self._placing:
            used = self.tenant_bytes(tenant.name)
            if used + max(size, _LEAST_CHARGE) > tenant.stored_bytes:
                raise OverQuota(
                    f"a matrix of {size_text(size)} is over this tenant's quota: "
                    f"{size_text(used)} of {size_text(tenant.stored_bytes)} are in use"
                )
            if size > self._budgets.device:
                raise OverQuota(
                    f"a matrix of {size_text(size)} does not fit the server's device memory of "
                    f"{size_text(self._budgets.device)}"
                )
            in_host = self._make_host_room(size)
            entry = Entry(tenant.name, np.empty(shape, np.uint8) if in_host else self._file(shape))
            with self._lock:
                self._entries.add(entry)
        return entry

    def commit(self, entry: Entry, digest: bytes) -> None:
        with self._lock:
            entry.digest, entry.last_used = digest, time.monotonic()
            kept = self._by_digest.setdefault((entry.tenant, digest), entry)
            if kept is not entry:
                kept.holders += 1
                kept.last_used = entry.last_used
                self._entries.discard(entry)
        self.operand(kept)  # now, rather than while the first product holds the device

    def host(self, matrices: dict[bytes, Bytes]) -> None:
        """Set the hosted models' matrices. They are for all tenants, and live in their bundles."""
        with self._lock:
            for digest in self._hosted.keys() - matrices.keys():
                self._hot.pop(self._hosted[digest], None)
            self._hosted = {
                digest: self._hosted.get(digest) or Entry("", matrix, digest)
                for digest, matrix in matrices.items()
            }

    def abandon(self, entry: Entry) -> None:
        with self._lock:
            if not entry.digest:
                self._entries.discard(entry)

    def find(self, tenant: str, digest: bytes) -> Entry | None:
        entry = self._by_digest.get((tenant, digest)) or self._hosted.get(digest)
        if entry:
            entry.last_used = time.monotonic()
        return entry

    def operand(self, entry: Entry) -> Operand:
        """The matrix on the device, in place of those that were used longest ago."""
        with self._lock:
            if entry in self._hot:
                self._hot.move_to_end(entry)
                return self._hot[entry]
            self._cool_down_to(self._budgets.device - entry.matrix.nbytes)
        operand = self._engine.load(entry.matrix)
        with self._lock:
            self._cool_down_to(self._budgets.device - operand.nbytes)
            if entry in self._entries or entry.digest in self._hosted:
                self._hot[entry] = operand
        return operand

    def clear_device(self) -> None:
        with self._lock:
            self._hot.clear()

    def release(self, tenant: str, digest: bytes) -> None:
        with self._lock:
            if entry := self._by_digest.get((tenant, digest)):
                entry.holders -= 1
                if not entry.holders:
                    self._forget(entry)

    def expire(self, idle_seconds: float) -> None:
        """Drop what departed clients left. A client that comes back just uploads again."""
        with self._lock:
            for entry in list(self._by_digest.values()):
                if time.monotonic() - entry.last_used > idle_seconds:
                    self._forget(entry)

    def tenant_bytes(self, tenant: str) -> int:
        with self._lock:
            return sum(entry.charge for entry in self._entries if entry.tenant == tenant)

    def tier_bytes(self) -> dict[str, int]:
        with self._lock:
            return {
                "device": sum(operand.nbytes for operand in self._hot.values()),
                "host": sum(entry.charge for entry in self._entries if not entry.on_disk),
                "disk": sum(entry.charge for entry in self._entries if entry.on_disk),
            }

    def _forget(self, entry: Entry) -> None:
        del self._by_digest[entry.tenant, entry.digest]
        self._entries.discard(entry)
        self._hot.pop(entry, None)

    def _cool_down_to(self, nbytes: int) -> None:
        used = sum(operand.nbytes for operand in self._hot.values())
        while self._hot and used > nbytes:
            used -= self._hot.popitem(last=False)[1].nbytes

    def _make_host_room(self, size: int) -> bool:
        """Move the matrices used longest ago to disk, if that makes room for `size` more."""
        excess = self.tier_bytes()["host"] + size - self._budgets.host
        with self._lock:
            movable = [
                entry
                for entry in self._by_digest.values()
                if not entry.on_disk and entry.charge >= _SMALLEST_ON_DISK
            ]
        if excess > sum(entry.charge for entry in movable):
            return False
        for entry in sorted(movable, key=lambda entry: entry.last_used):
            if excess > 0:
                file = self._file(entry.matrix.shape)
                file[...] = entry.matrix
                entry.matrix = file
                excess -= entry.charge
        return True

    def _file(self, shape: tuple[int, ...]) -> Bytes:
        """An array in a nameless file, which a crash cannot leave behind."""
        size = math.prod(shape)
        if self.tier_bytes()["disk"] + size > self._budgets.disk:
            raise OverQuota(f"the server has no room to store another {size_text(size)}")
        try:
            with tempfile.TemporaryFile(dir=self._budgets.folder) as file:
                # Claimed now: on a full disk, writing to a mapped hole kills the process.
                os.posix_fallocate(file.fileno(), 0, size)
                return np.memmap(file, np.uint8, "r+", shape=shape)
        except OSError as error:
            raise OverQuota(
                f"the server cannot store {size_text(size)}: {error.strerror}"
            ) from None
