"""Who gets the device next. Each test holds it, fills the queue, and then reads the order."""

import contextlib
import gc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from grpc import StatusCode

from support.harness import TappedServer, gaussian, relative_error
from support.rig import (
    Filled,
    RawStream,
    WatchedEngine,
    metric,
    tenants_with_tokens,
    until,
    words_of,
)
from veilmul_common.protocol import wire
from veilmul_common.veilmul_pb2 import PRIORITY_BATCH, PRIORITY_NORMAL, PRIORITY_URGENT
from veilmul_server.scheduling import policy
from veilmul_server.scheduling.policy import FairPolicy, Task

TOO_MANY_TO_MERGE = 20


class HeldQueue:
    def __init__(self, stack):
        tenants, self.tokens = tenants_with_tokens(a={}, b={}, capped={"priority": "batch"})
        self._stack, self.engine, self.matrix = stack, WatchedEngine(), Filled()
        self.server = stack.enter_context(TappedServer(self.engine, None, tenants, queue_limit=4))
        stack.callback(self.engine.free.set)
        for tenant in self.tokens:
            self.matrix.upload(self.stream(tenant))
        self.engine.free.clear()
        self.stream("a").send(self.matrix.product(0))
        until(lambda: self.engine.batches)

    @property
    def depth(self):
        return metric(self.server, "queue_depth")

    def stream(self, tenant, **options):
        stream = RawStream(self.server.address, self.tokens[tenant], **options)
        return self._stack.enter_context(stream)

    def add(self, tenant, word, priority=PRIORITY_NORMAL, rows=TOO_MANY_TO_MERGE, **options):
        stream, depth = self.stream(tenant, **options), self.depth
        stream.send(self.matrix.product(word, rows, priority))
        until(lambda: self.depth > depth)
        return stream

    def order(self, *streams):
        self.engine.free.set()
        for stream in streams:
            stream.reply()
        return [batch[0] for batch in self.engine.batches[1:]]


@pytest.fixture
def held():
    with contextlib.ExitStack() as stack:
        yield HeldQueue(stack)


def test_urgent_work_overtakes_at_the_next_chunk_up_to_the_allowance(held):
    streams = [
        held.add("capped", 1, PRIORITY_URGENT),
        held.add("a", 2, PRIORITY_BATCH),
        held.add("a", 3, PRIORITY_NORMAL),
        held.add("b", 4, PRIORITY_URGENT),
    ]
    assert held.order(*streams) == [4, 3, 1, 2]


def test_the_sdk_sends_its_priority(server):
    server.tap.record()
    for priority in ("urgent", "normal", "batch"):
        with server.connect(level=0, priority=priority) as client:
            client.upload(np.eye(2, dtype="f4"))([1, 2])
    sent = [seen.request.product.priority for seen in server.tap.products]
    assert sent == [PRIORITY_URGENT, PRIORITY_NORMAL, PRIORITY_BATCH]


def test_a_tenant_that_has_had_the_device_waits_for_one_that_has_not(held):
    assert held.order(held.add("a", 1), held.add("a", 2), held.add("b", 3)) == [3, 1, 2]


def test_small_calls_of_several_clients_merge_and_each_gets_its_own_rows(held):
    streams = [held.add("a", word, rows=word) for word in (1, 2, 3)]
    other = held.add("b", 9, rows=1)
    held.order(other)
    for word, stream in enumerate(streams, 1):
        assert np.frombuffer(stream.reply().values, "u8").tolist() == [2 * word] * 2 * word
    assert sorted(held.engine.batches[1:]) == [[1, 2, 2, 3, 3, 3], [9]]


def test_a_merged_call_does_not_fail_for_anothers_sake(held):
    def fail_on_sevens(values):
        if 7 in values[:, 0, 0]:
            raise torch.OutOfMemoryError

    held.engine.before_product = fail_on_sevens
    failing, innocent = held.add("a", 7, rows=1), held.add("a", 1, rows=1)
    held.engine.free.set()
    assert failing.refusal() == StatusCode.RESOURCE_EXHAUSTED
    assert words_of(innocent.reply()) == {2}


def test_cancelled_and_expired_work_is_dropped_and_frees_its_place(held):
    kept = [held.add("a", 1), held.add("a", 2)]
    cancelled, expired = held.add("a", 3), held.add("a", 4, timeout=2)
    cancelled.call.cancel()
    assert expired.refusal() == StatusCode.DEADLINE_EXCEEDED
    until(lambda: sum(not task.wanted() for task in held.server._service._scheduler._waiting) == 2)
    kept.append(held.stream("a"))
    kept[-1].send(held.matrix.product(5, TOO_MANY_TO_MERGE))
    until(lambda: held.depth == 3)
    assert held.order(*kept) == [1, 2, 5]


@pytest.mark.parametrize(
    "ending", ["cancelled when idle", "cancelled in the queue", "refused", "out of memory"]
)
def test_a_stream_that_ends_frees_its_request_without_the_collector(
    held, monkeypatch, request, ending
):
    """Full collections are rare with torch loaded, and a request can take many megabytes."""
    received, unframe = [], wire.unframe

    def watched(*arguments):
        values, header = unframe(*arguments)
        received.append(weakref.ref(values))
        return values, header

    def run_out(_):
        raise MemoryError

    monkeypatch.setattr(wire, "unframe", watched)
    request.addfinalizer(gc.enable)
    gc.disable()
    if ending == "refused":
        assert held.stream("a").refusal(held.matrix.product(rows=0)) == StatusCode.INVALID_ARGUMENT
    else:
        stream = held.add("a", 1)
        if ending == "out of memory":
            held.engine.before_product = run_out
            held.engine.free.set()
            assert stream.refusal() == StatusCode.RESOURCE_EXHAUSTED
        elif ending == "cancelled when idle":
            held.order(stream)
            stream.call.cancel()
            for _ in range(50):  # gRPC tells a handler of this in one of two ways, by a race
                with held.stream("a") as stream:
                    stream.ask(held.matrix.product())
                    stream.call.cancel()
        else:
            stream.call.cancel()
            until(lambda: not held.server._service._scheduler._waiting[0].wanted())
            held.engine.free.set()
    until(lambda: received and all(values() is None for values in received), seconds=10)


def test_a_full_queue_refuses_only_its_own_tenant_and_class_and_the_sdk_backs_off(held, rng):
    w, x = gaussian(rng, 4, 4), gaussian(rng, 4)
    with held.server.connect(level=0, token=held.tokens["a"]) as client:
        matrix = client.upload(w)
        streams = [held.add("a", word) for word in range(1, 5)]
        assert held.stream("a").refusal(held.matrix.product()) == StatusCode.RESOURCE_EXHAUSTED
        streams += [held.add("b", 5), held.add("a", 6, PRIORITY_URGENT)]
        with ThreadPoolExecutor() as pool:
            call = pool.submit(matrix, x)
            labels = {"method": "Compute", "code": "RESOURCE_EXHAUSTED"}
            until(lambda: metric(held.server, "requests_total", **labels) >= 3)
            held.order(*streams)
            assert relative_error(call.result(), x @ w.T) < 1e-4
        assert client.stats.retries >= 2


def simulate(monkeypatch, loads, turns=3000, joins_at=0):
    """Each (tenant, urgency, seconds) always has a chunk waiting; the last only from `joins_at`."""
    fair, clock, order = FairPolicy(), [0.0], []
    monkeypatch.setattr(policy, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    tasks = [Task(tenant, urgency, seconds, None, None, None) for tenant, urgency, seconds in loads]
    for turn in range(turns):
        task = fair.pick(tasks if turn >= joins_at else tasks[:-1])
        fair.charge(task, task.kind)
        clock[0] += task.kind
        order.append(task)
    return order


def seconds_by_tenant(order):
    seconds = Counter()
    for task in order:
        seconds[task.tenant] += task.kind
    return seconds


def test_tenants_share_by_work_done_not_by_calls_or_streams(monkeypatch):
    seconds = seconds_by_tenant(simulate(monkeypatch, [("a", 1, 0.05)] * 8 + [("b", 1, 0.002)]))
    assert seconds["a"] == pytest.approx(seconds["b"], rel=0.02)


def test_a_tenant_saves_up_little_credit_while_idle(monkeypatch):
    order = simulate(monkeypatch, [("a", 1, 0.01), ("late", 1, 0.01)], joins_at=2000)
    seconds = seconds_by_tenant(order[2000:])
    assert seconds["late"] - seconds["a"] < 0.3


@pytest.mark.parametrize("seconds", [0.01, 2.0])
def test_nothing_starves_and_urgent_work_still_leads(monkeypatch, seconds):
    order = simulate(monkeypatch, [(str(urgency), urgency, seconds) for urgency in range(3)])
    for urgency, longest in enumerate([3, *[max(1 / seconds, 8) + 3] * 2]):
        turns = [0, *(at for at, task in enumerate(order) if task.urgency == urgency), len(order)]
        assert np.diff(turns).max() <= longest
