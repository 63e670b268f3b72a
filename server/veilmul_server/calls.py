"""What every handler does: name the tenant, count the call, and turn failures into a status."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import grpc
import torch
from google.protobuf.message import DecodeError

from veilmul_common.network import DO_NOT_RETRY
from veilmul_server.access import Access
from veilmul_server.errors import Overloaded, Refusal
from veilmul_server.logs import fields
from veilmul_server.metrics import Metrics
from veilmul_server.store import Store
from veilmul_server.tenants import Tenant

_log = logging.getLogger(__name__)


class Calls:
    def __init__(self, access: Access, metrics: Metrics, store: Store) -> None:
        self.access = access
        self.metrics = metrics
        self._store = store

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
            _log.info("call refused", extra=fields(method=method, code=code.name, reason=reason))
            if final:
                context.set_trailing_metadata((DO_NOT_RETRY,))
            context.abort(code, reason)

        try:
            yield
        except grpc.RpcError:  # the client went away
            return
        except Refusal as refusal:
            abort(refusal.code, str(refusal), final=refusal.final)
        except DecodeError:
            abort(Refusal.code, "the request is not a well-formed message")
        except (torch.OutOfMemoryError, MemoryError):
            self._store.clear_device()  # gives the client's next try the best chance
            abort(Overloaded.code, "the server ran out of memory")
        except Exception:
            _log.exception("call failed", extra=fields(method=method))
            abort(grpc.StatusCode.INTERNAL, "the server failed; see its log", final=True)
