"""An engine over a Ray cluster. Each matrix is split by output rows, with one actor to a GPU.

Ray places the actors and restarts those that die. Their rows come back from the server's store.
"""

import itertools
import logging
import queue
import socket
import weakref
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from veilmul_common.arrays import Bytes
from veilmul_common.errors import InputError, UnavailableError
from veilmul_common.protocol.geometry import Geometry
from veilmul_common.protocol.network import Address
from veilmul_common.sizes import ceil_div
from veilmul_server.engine import Operand, OperandLost
from veilmul_server.engine.shard import Shard
from veilmul_server.errors import Unavailable
from veilmul_server.runtime.logs import fields

_log = logging.getLogger(__name__)

_RUN_BYTES = 256 << 20  # of a matrix in one transfer, so that Ray's object store stays small
_CONNECT_SECONDS = 10
_ANSWER_SECONDS = 120  # an actor whose node is gone waits for a GPU that may never come


@dataclass(eq=False)
class Sharded:
    """A matrix that is spread over a cluster's workers."""

    key: int
    runs: list[tuple[Any, list[int]]]  # each actor and its runs' first rows, in the rows' order
    nbytes: int = 0


class ShardedEngine:
    """The engine that spreads each product over a Ray cluster."""

    def __init__(self, address: str, device: str) -> None:
        head = Address.parse(address)
        try:
            # Ray itself would try a wrong address for many minutes.
            socket.create_connection((head.host, head.port), _CONNECT_SECONDS).close()
            ray.init(address, configure_logging=False, log_to_driver=False)
        except (OSError, RuntimeError, ValueError) as error:
            raise UnavailableError(f"cannot join the Ray cluster at {address}: {error}") from None
        actor: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=2)(Shard)
        self._actors = [actor.options(**place).remote(device) for place in _places(device)]
        try:
            described = ray.get(
                [actor.describe.remote() for actor in self._actors], timeout=_ANSWER_SECONDS
            )
        except RayError as error:
            raise UnavailableError(
                "the Ray workers did not start. Each node needs Veilmul's [ray] extra, and its "
                f"GPUs free: {str(error).splitlines()[-1]}"
            ) from None
        devices, names, memories = zip(*described, strict=True)
        self.device_name = f"{len(devices)} × {', '.join(sorted(set(devices)))}"
        self.name = ", ".join(sorted(set(names)))
        self.memory = len(memories) * int(min(memories))  # shares are equal
        self._keys = itertools.count()
        self._unused: queue.SimpleQueue[int] = queue.SimpleQueue()

    def load(self, matrix: Bytes) -> Sharded:
        self._drop_unused()
        operand, count = Sharded(next(self._keys), []), len(self._actors)
        # The collector may run inside a call to Ray, so it only leaves a note.
        weakref.finalize(operand, self._unused.put, operand.key)
        share, step = ceil_div(len(matrix), count), max(1, _RUN_BYTES // matrix[0].nbytes)
        loads = []
        # Starting from another actor each time spreads matrices that have few rows.
        for turn, start in enumerate(range(0, len(matrix), share), operand.key):
            actor, stop = self._actors[turn % count], min(start + share, len(matrix))
            firsts = list(range(start, stop, step))
            operand.runs.append((actor, firsts))
            loads.append([(actor, at, matrix[at : min(at + step, stop)]) for at in firsts])
        for wave in itertools.zip_longest(*loads):
            sent = [
                actor.load.remote(operand.key, first, np.asarray(rows))
                for actor, first, rows in filter(None, wave)
            ]
            operand.nbytes += sum(_answers(sent))
        return operand

    def multiply(self, operand: Operand, values: Bytes, reply_bytes: int) -> Bytes:
        return self._compute(cast(Sharded, operand), values, None, reply_bytes)

    def convolve(
        self, operand: Operand, values: Bytes, geometry: Geometry, reply_bytes: int
    ) -> Bytes:
        return self._compute(cast(Sharded, operand), values, geometry, reply_bytes)

    def _compute(
        self, operand: Sharded, values: Bytes, geometry: Geometry | None, reply_bytes: int
    ) -> Bytes:
        self._drop_unused()
        shared = ray.put(values)  # crosses to each node once, however many GPUs it has
        parts = _answers([
            actor.compute.remote(operand.key, firsts, shared, geometry, reply_bytes)
            for actor, firsts in operand.runs
        ])  # fmt: skip
        if any(part is None for part in parts):
            _log.warning("a worker was replaced; loading its rows again")
            raise OperandLost("a worker has lost its part of the matrix")
        return np.concatenate(parts, axis=1)

    def _drop_unused(self) -> None:
        keys = []
        try:
            while True:
                keys.append(self._unused.get_nowait())
        except queue.Empty:
            for actor in self._actors if keys else ():
                actor.drop.remote(keys)


def _places(device: str) -> list[dict[str, Any]]:
    """Ray's options for each actor: one a GPU, or on a cluster without any, one a node."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if gpus and device != "cpu":
        return [{"num_gpus": 1}] * gpus
    if device.startswith("cuda"):
        raise InputError(f"device {device} was asked for, but the Ray cluster has no GPU")
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    return [
        {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)} for node in nodes
    ]


def _answers(calls: list[Any]) -> list[Any]:
    try:
        return ray.get(calls, timeout=_ANSWER_SECONDS)
    except RayTaskError:  # the actor's own error, which Ray also gives that error's type
        raise
    except RayError as error:
        _log.warning("a worker did not answer", extra=fields(reason=type(error).__name__))
        raise Unavailable("a worker of the cluster did not answer") from None
