"""A Ray actor: one device, holding runs of rows of each matrix."""

import numpy as np

from veilmul_common.arrays import Bytes
from veilmul_common.protocol.geometry import Geometry
from veilmul_server.engine.limbs import Limbs
from veilmul_server.engine.selftest import choose_engine


class Shard:
    """One worker of a cluster, with its own engine and its share of each matrix."""

    def __init__(self, device: str) -> None:
        self._engine = choose_engine(device)
        self._runs: dict[int, dict[int, Limbs]] = {}  # by matrix, then by first row

    def describe(self) -> tuple[str, str, int]:
        return self._engine.device_name, self._engine.name, self._engine.memory

    def load(self, key: int, first: int, rows: Bytes) -> int:
        limbs = self._runs.setdefault(key, {})[first] = self._engine.load(rows)
        return limbs.nbytes

    def drop(self, keys: list[int]) -> None:
        for key in keys:
            self._runs.pop(key, None)

    def compute(
        self,
        key: int,
        firsts: list[int],
        values: Bytes,
        geometry: Geometry | None,
        reply_bytes: int,
    ) -> Bytes | None:
        """None if a run is missing, as it is after Ray has restarted this actor."""
        runs = self._runs.get(key, {})
        if not runs.keys() >= set(firsts):
            return None
        parts = [
            self._engine.convolve(runs[first], values, geometry, reply_bytes, first)
            if geometry
            else self._engine.multiply(runs[first], values, reply_bytes)
            for first in firsts
        ]
        return np.concatenate(parts, axis=1)
