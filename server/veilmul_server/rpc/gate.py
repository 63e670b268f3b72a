"""Letting calls in. Each open call holds a thread, so each is counted and none may sit silent."""

import abc
import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import grpc

from veilmul_common.protocol import wire
from veilmul_server.errors import Overloaded
from veilmul_server.rpc.calls import Calls

_HEALTH = "/grpc.health.v1.Health/"
_COMPUTE = f"/{wire.SERVICE}/Compute"
_OTHER_CALLS = 64  # for each tenant beside its streams, and for all health checks together


@dataclass(eq=False)
class _Call:
    context: grpc.ServicerContext
    tenant: str  # empty for a health check
    silent_since: float = math.inf  # when the server began to wait for the client
    last_active: float = -math.inf  # infinite from a request until its reply has gone

    def receive(self, requests: Iterator[Any]) -> Iterator[Any]:
        self.silent_since = time.monotonic()
        for request in requests:
            self.silent_since = self.last_active = math.inf
            yield request
            self.silent_since = time.monotonic()


class _Interceptor(grpc.ServerInterceptor):
    """Stands before every service of a port, and decides before any message is read."""

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        method, inner = handler_call_details.method, continuation(handler_call_details)
        if inner is None:
            return None
        answer = inner.unary_unary or inner.unary_stream or inner.stream_stream

        def replies(requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
            with self._admitted(method, context) as call:
                requests = call.receive(requests)
                given = requests if inner.request_streaming else next(requests, None)
                if given is None:
                    context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call has no request")
                answered = answer(given, context)
                for reply in answered if inner.response_streaming else [answered]:
                    call.silent_since = time.monotonic()
                    yield reply
                    call.silent_since, call.last_active = math.inf, time.monotonic()

        # On the wire a unary call is a stream of one. Taken as unary, gRPC would wait for its
        # request, for ever, before any of this ran.
        return grpc.stream_stream_rpc_method_handler(
            replies, inner.request_deserializer, inner.response_serializer
        )

    @abc.abstractmethod
    def _admitted(
        self, method: str, context: grpc.ServicerContext
    ) -> contextlib.AbstractContextManager[_Call]: ...


class Gate(_Interceptor):
    """The guard of the clients' port, where each tenant has its own limits."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._lock = threading.Lock()
        self._counts: Counter[tuple[str, bool]] = Counter()
        self._open: set[_Call] = set()

    def active_since(self, moment: float) -> bool:
        """Whether any tenant's call that is still open has been at work since then."""
        with self._lock:
            return any(call.tenant and call.last_active > moment for call in self._open)

    def cancel_silent(self, seconds: float) -> None:
        """End the calls whose clients neither send nor read, and so free what they hold."""
        with self._lock:
            silent = [c for c in self._open if time.monotonic() - c.silent_since > seconds]
        for call in silent:
            call.context.cancel()

    @contextlib.contextmanager
    def _admitted(self, method: str, context: grpc.ServicerContext) -> Iterator[_Call]:
        name, limit = "", _OTHER_CALLS
        is_stream = method == _COMPUTE
        with self._calls.refusals(method.rpartition("/")[2], context):
            if not method.startswith(_HEALTH):
                self._calls.access.refresh()  # a new token works at once
                tenant = self._calls.access.caller(context)()
                name, limit = tenant.name, tenant.streams if is_stream else limit
            with self._lock:
                if self._counts[name, is_stream] >= limit:
                    kind = "streams" if is_stream else "calls"
                    raise Overloaded(f"this caller has its limit of {limit} {kind} open")
                self._counts[name, is_stream] += 1
                self._open.add(call := _Call(context, name))
        self._calls.metrics.streams.inc(is_stream)
        try:
            yield call
        finally:
            self._calls.metrics.streams.dec(is_stream)
            with self._lock:
                self._counts[name, is_stream] -= 1
                self._open.remove(call)


class PlainGate(_Interceptor):
    """The guard of the plain health port, where a probe looks like any other caller.

    So nobody is refused. Past the limit the oldest call is ended, and a probe is over long before
    it could be the oldest.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._open: list[_Call] = []  # oldest first

    @contextlib.contextmanager
    def _admitted(self, method: str, context: grpc.ServicerContext) -> Iterator[_Call]:
        with self._lock:
            self._open.append(call := _Call(context, ""))
            oldest = self._open.pop(0) if len(self._open) > self._limit else None
        if oldest:
            oldest.context.cancel()
        try:
            yield call
        finally:
            with self._lock, contextlib.suppress(ValueError):
                self._open.remove(call)
