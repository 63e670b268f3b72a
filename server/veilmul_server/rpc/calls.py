"""What every handler does: name the tenant, count the call, and turn failures into a status."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError

from veilmul_common.protocol.network import DO_NOT_RETRY
from veilmul_server.engine import OUT_OF_MEMORY
from veilmul_server.errors import Overloaded, Refusal
from veilmul_server.identity.access import Access
from veilmul_server.identity.tenants import Tenant
from veilmul_server.rpc.health import Health
from veilmul_server.runtime.logs import fields
from veilmul_server.runtime.metrics import Metrics
from veilmul_server.storage.device import Device

_log = logging.getLogger(__name__)


class Calls:
    """The part of handling that all calls share: the tenant, metrics and refusals."""

    def __init__(self, access: Access, metrics: Metrics, device: Device, health: Health) -> None:
        self.access = access
        self.metrics = metrics
        self._device = device
        self._health = health

    def unary(
        self, method: str, kind: Any, answer: Callable[[Any, Tenant, grpc.ServicerContext], bytes]
    ) -> Any:
        def handle(message: bytes, context: grpc.ServicerContext) -> bytes | None:
            with self.refusals(method, context):
                reply = answer(kind.FromString(message), self.access.caller(context)(), context)
                self.metrics.requests.labels(method, "OK").inc()
                self.metrics.received_bytes.inc(len(message))
                self.metrics.sent_bytes.inc(len(reply))
                return reply

        return grpc.unary_unary_rpc_method_handler(handle)

    @contextlib.contextmanager
    def refusals(self, method: str, context: grpc.ServicerContext) -> Iterator[None]:
        """Turn whatever goes wrong into a status for this one call."""

        def abort(code: grpc.StatusCode, reason: str, *, final: bool = False) -> NoReturn:
            self.metrics.requests.labels(method, code.name).inc()
            # The complaint about a bad request may quote it, so only its sender sees that.
            logged = None if code == Refusal.code else reason
            refused = fields(method=method, code=code.name, reason=logged, peer=context.peer())
            _log.info("call refused", extra=refused)
            if final:
                context.set_trailing_metadata((DO_NOT_RETRY,))
            context.abort(code, reason)

        try:
            yield
        except grpc.RpcError as error:  # the client went away
            # gRPC keeps the error in a cycle, where its frames would hold the last messages.
            error.__traceback__ = None
        except Refusal as refusal:
            abort(refusal.code, str(refusal), final=refusal.final)
        except DecodeError:
            abort(Refusal.code, "the request is not a well-formed message")
        except OUT_OF_MEMORY:
            # For the next call's sake. This one is not tried again, or it would keep emptying it.
            self._device.clear()
            abort(Overloaded.code, "the server ran out of memory for this call", final=True)
        except Exception:
            _log.exception("call failed", extra=fields(method=method))
            self._health.doubt()
            abort(grpc.StatusCode.INTERNAL, "the server failed; see its log", final=True)
