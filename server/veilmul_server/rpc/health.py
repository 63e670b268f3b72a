"""What the server says of its own health.

After a CUDA error every later product fails, and only a new process cures that. So after a call
fails unexpectedly the device is tested, and while it fails the server asks to be restarted.
"""

import logging

import numpy as np
from grpc_health.v1 import health, health_pb2

from veilmul_common.arrays import Bytes
from veilmul_common.protocol import wire
from veilmul_server.engine import OUT_OF_MEMORY, Engine
from veilmul_server.errors import Unavailable
from veilmul_server.scheduling.policy import Task
from veilmul_server.scheduling.scheduler import Scheduler

_log = logging.getLogger(__name__)

_OUTPUTS, _INPUTS, _ROWS = 256, 512, 8  # too large for an engine to keep off its device
_Status = health_pb2.HealthCheckResponse


class Health:
    """The server's health status, and the test of the device that decides it."""

    def __init__(self, engine: Engine, scheduler: Scheduler) -> None:
        self.servicer = health.HealthServicer()
        self._engine = engine
        self._scheduler = scheduler
        self._in_doubt = False
        self._report(serving=True)

    def doubt(self) -> None:
        self._in_doubt = True

    def settle_doubt(self) -> None:
        """A chore. A device that fails stays in doubt, so one that recovers serves again."""
        if not self._in_doubt:
            return
        self._in_doubt = False  # first, so that a call which fails meanwhile is not forgotten
        try:
            self._require_known_answer()
        except (Unavailable, *OUT_OF_MEMORY):  # these pass without a restart, and prove nothing
            self._in_doubt = True
        except Exception:
            self._in_doubt = True
            if self._serving:
                _log.exception("the device fails its test")
                self._report(serving=False)
        else:
            if not self._serving:
                _log.warning("the device passes its test again")
                self._report(serving=True)

    def _require_known_answer(self) -> None:
        random = np.random.default_rng(0)
        matrix = random.integers(-(2**14), 2**14, (_OUTPUTS, _INPUTS), np.int64)
        words = random.integers(0, 2**64, (_ROWS, _INPUTS), np.uint64)
        operand = self._engine.load(matrix[:, :, None].view(np.uint8))

        def multiply(values: Bytes) -> Bytes:
            return self._engine.multiply(operand, values, 8)

        # In its turn like any product, since an engine runs one at a time.
        task = Task("", 0, object(), words[:, :, None].view(np.uint8), multiply, lambda: True)
        if self._scheduler.run(task).tobytes() != (words @ matrix.view(np.uint64).T).tobytes():
            raise ArithmeticError("a product with a known answer came out wrong")

    def _report(self, *, serving: bool) -> None:
        self._serving = serving
        for service in (health.OVERALL_HEALTH, wire.SERVICE):
            self.servicer.set(service, _Status.SERVING if serving else _Status.NOT_SERVING)
