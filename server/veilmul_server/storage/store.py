"""Whose matrices are here, and for how long."""

import threading
import time
from collections import Counter, OrderedDict

from veilmul_common.arrays import Bytes
from veilmul_common.sizes import size_text
from veilmul_server.engine import Engine
from veilmul_server.errors import Overloaded, OverQuota
from veilmul_server.identity.tenants import Tenant
from veilmul_server.storage.device import Device
from veilmul_server.storage.tiers import Budgets, Entry, Tiers


class Store:
    """Every matrix that the server holds, by tenant.

    Tenants share nothing, not even equal matrices: a quicker upload would betray the other's.
    """

    def __init__(self, engine: Engine, budgets: Budgets) -> None:
        self.budgets = budgets
        self.device = Device(engine, budgets.device)
        self._tiers = Tiers(budgets)
        self._lock = threading.Lock()  # never held during slow work: every product takes it
        self._whole: OrderedDict[tuple[str, bytes], Entry] = OrderedDict()  # oldest use first
        self._hosted: dict[bytes, Entry] = {}
        self._charged: Counter[str] = Counter()
        self._arriving: Counter[str] = Counter()  # the part of that which is mid-upload

    def reserve(self, tenant: Tenant, shape: tuple[int, int, int]) -> Entry:
        """Room for an upload, or a refusal before anything is allocated."""
        entry = Entry(tenant.name, shape)
        with self._lock:
            self._require_quota(tenant, entry.charge)
            self.device.require_fit(entry.charge)
            moving = self._tiers.place(entry, self._whole.values())
            self._charged[tenant.name] += entry.charge
            self._arriving[tenant.name] += entry.charge
        try:
            while moving:
                file = self._tiers.allocate(moving[-1])
                file[...] = moving[-1].matrix
                moving.pop().matrix = file
            entry.matrix = self._tiers.allocate(entry)
        except BaseException:
            with self._lock:
                for unmoved in moving:
                    if not unmoved.forgotten:
                        self._tiers.rebook(unmoved, on_disk=False)
            self.abandon(entry)
            raise
        return entry

    def commit(self, entry: Entry, digest: bytes) -> None:
        with self._lock:
            self._arriving[entry.tenant] -= entry.charge
            entry.digest = digest
            kept = self._whole.setdefault((entry.tenant, digest), entry)
            self._touch(kept)
            if kept is not entry:
                kept.holders += 1
                self._unbook(entry)
        self.device.warm(kept)

    def abandon(self, entry: Entry) -> None:
        with self._lock:
            if not entry.digest:
                self._arriving[entry.tenant] -= entry.charge
                self._unbook(entry)

    def host(self, matrices: dict[bytes, Bytes]) -> None:
        """Set the hosted models' matrices. They are for all tenants, and live in their bundles."""
        with self._lock:
            for digest in self._hosted.keys() - matrices.keys():
                self._hosted[digest].forgotten = True
                self.device.drop(self._hosted[digest])
            self._hosted = {
                digest: self._hosted.get(digest) or Entry("", matrix.shape, matrix, digest)
                for digest, matrix in matrices.items()
            }

    def find(self, tenant: str, digest: bytes) -> Entry | None:
        with self._lock:
            if entry := self._whole.get((tenant, digest)):
                self._touch(entry)
            return entry or self._hosted.get(digest)

    def release(self, tenant: str, digest: bytes) -> None:
        with self._lock:
            if entry := self._whole.get((tenant, digest)):
                entry.holders -= 1
                if not entry.holders:
                    self._unbook(self._whole.pop((tenant, digest)))

    def expire(self, idle_seconds: float) -> None:
        """Drop what departed clients left. A client that comes back just uploads again."""
        with self._lock:
            cutoff = time.monotonic() - idle_seconds
            while self._whole and next(iter(self._whole.values())).last_used <= cutoff:
                self._unbook(self._whole.popitem(last=False)[1])

    def tenant_bytes(self, tenant: str) -> int:
        return self._charged[tenant]

    def tier_bytes(self) -> dict[str, int]:
        return {"device": self.device.used, "host": self._tiers.host, "disk": self._tiers.disk}

    def _require_quota(self, tenant: Tenant, size: int) -> None:
        used = self._charged[tenant.name]
        if used + size > tenant.stored_bytes:
            # What is in the way may be this very upload's last try, on a stream that just broke.
            may_pass = used - self._arriving[tenant.name] + size <= tenant.stored_bytes
            raise (Overloaded if may_pass else OverQuota)(
                f"a matrix of {size_text(size)} is over this tenant's quota: "
                f"{size_text(used)} of {size_text(tenant.stored_bytes)} are in use"
            )

    def _touch(self, entry: Entry) -> None:
        entry.last_used = time.monotonic()
        self._whole.move_to_end((entry.tenant, entry.digest))

    def _unbook(self, entry: Entry) -> None:
        entry.forgotten = True
        self._charged[entry.tenant] -= entry.charge
        self._tiers.book(entry, -1)
        self.device.drop(entry)
