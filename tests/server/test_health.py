"""What an orchestrator's probes see."""

import contextlib
import threading

import grpc
import pytest
import torch
from grpc import StatusCode

from support.harness import TappedServer
from support.rig import Filled, RawStream, WatchedEngine, until
from veilmul import UnavailableError
from veilmul_common.protocol.network import Address
from veilmul_server.cli.probe import require_serving


class AilingEngine(WatchedEngine):
    """Each product passes through the next of `faults`. The last one stays."""

    def __init__(self, *faults):
        super().__init__()
        self.faults = list(faults)

    def multiply(self, *arguments):
        fault = self.faults.pop(0) if self.faults[1:] else self.faults[0]
        return fault(super().multiply(*arguments))


def illegal_access(_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def out_of_memory(_):
    raise torch.OutOfMemoryError


def wrong(product):
    return ~product


def right(product):
    return product


@pytest.fixture(autouse=True)
def _quick_chores(monkeypatch):
    monkeypatch.setattr("veilmul_server.server._CHORE_SECONDS", 0.02)


def is_serving(server):
    try:
        require_serving(Address.parse(server.health_address))
    except UnavailableError as error:
        assert "is not serving" in str(error)
        return False
    return True


@contextlib.contextmanager
def after_a_failed_call(engine):
    with (
        TappedServer(engine, health_listen="127.0.0.1:0") as server,
        RawStream(server.address) as raw,
    ):
        assert is_serving(server)
        assert raw.refusal(Filled().upload(raw).product()) == StatusCode.INTERNAL
        yield server


@pytest.mark.parametrize("lasting", [illegal_access, wrong])
def test_a_server_is_unhealthy_for_as_long_as_its_device_fails(lasting):
    engine = AilingEngine(illegal_access, lasting)
    with after_a_failed_call(engine) as server:
        until(lambda: not is_serving(server))
        engine.faults = [right]
        until(lambda: is_serving(server))


def test_one_failed_call_and_a_full_device_are_no_reason_for_a_restart(caplog):
    engine = AilingEngine(illegal_access, out_of_memory, out_of_memory, right)
    with after_a_failed_call(engine) as server:
        until(lambda: len(engine.batches) == 4)
        assert is_serving(server)
    assert "the device fails" not in caplog.text


@pytest.mark.parametrize(
    "method",
    [
        "/grpc.health.v1.Health/Check",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ],
)
def test_silent_calls_cannot_keep_a_probe_from_the_plain_port(method):
    never = threading.Event()
    with (
        TappedServer(health_listen="127.0.0.1:0") as server,
        grpc.insecure_channel(server.health_address, [("grpc.enable_http_proxy", 0)]) as channel,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(never.set)
        calls = [channel.stream_unary(method).future(iter(never.wait, True)) for _ in range(100)]
        until(lambda: sum(call.done() for call in calls) >= 100 - 32)
        assert is_serving(server)
