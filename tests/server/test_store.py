"""Quotas, budgets, tiers, expiry and unfinished uploads."""

import errno
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
from grpc import StatusCode

from support.harness import TappedServer, gaussian, relative_error
from support.rig import (
    PATIENCE,
    Filled,
    RawStream,
    WatchedEngine,
    metric,
    tenants_with_tokens,
    until,
    words_of,
)
from veilmul import UnavailableError
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.protocol import wire
from veilmul_common.protocol.network import DO_NOT_RETRY

MIB = 1 << 20
EMPTY = {"device": 0, "host": 0, "disk": 0}


def mebibyte(value):
    return Filled(value, 1024, 1024)


def part(outputs, inputs, value_bytes=1, rows=1, columns=1):
    shape = pb.MatrixPart(
        outputs=outputs, inputs=inputs, value_bytes=value_bytes, rows=rows, columns=columns
    )
    return wire.frame(np.zeros(rows * columns * value_bytes, "u1"), pb.Request(part=shape))


def test_matrices_move_between_tiers_within_their_budgets(tmp_path):
    budgets = {"device_memory": "4MiB", "host_memory": "2MiB", "disk_space": "3MiB"}
    with TappedServer(spill_folder=tmp_path, **budgets) as server, RawStream(server.address) as raw:
        matrices = [mebibyte(value).upload(raw) for value in range(1, 6)]
        for value, matrix in 2 * list(enumerate(matrices, 1)):
            assert words_of(raw.ask(matrix.product())) == {1024 * value}
            assert 0 < metric(server, "stored_bytes", tier="device") <= 4 * MIB
        assert metric(server, "stored_bytes", tier="host") == 2 * MIB
        assert metric(server, "stored_bytes", tier="disk") == 3 * MIB
        assert not list(tmp_path.iterdir())  # nameless, so a crash leaves nothing
        assert raw.refusal(mebibyte(6).part) == StatusCode.RESOURCE_EXHAUSTED
        server.store.expire(0)
        assert server.store.tier_bytes() == EMPTY


def test_a_slow_spill_holds_up_no_other_upload_or_product(monkeypatch):
    spilling, resume = threading.Event(), threading.Event()
    monkeypatch.setattr("os.posix_fallocate", lambda *_: (spilling.set(), resume.wait(PATIENCE)))
    with (
        TappedServer(host_memory=MIB + 8192) as server,
        RawStream(server.address) as slow,
        RawStream(server.address, timeout=PATIENCE / 2) as other,
    ):
        moving = mebibyte(3).upload(slow)
        slow.send(mebibyte(4).part)
        assert spilling.wait(PATIENCE)
        assert words_of(other.ask(Filled(5).upload(other).product())) == {10}
        assert words_of(other.ask(moving.product())) == {3 * 1024}
        resume.set()


def test_a_full_disk_refuses_one_upload_and_loses_nothing(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.posix_fallocate", full)
    with TappedServer(host_memory=MIB) as server, RawStream(server.address) as raw:
        kept = mebibyte(1).upload(raw)
        before = server.store.tier_bytes()
        with RawStream(server.address) as refused:
            assert refused.refusal(mebibyte(2).part) == StatusCode.RESOURCE_EXHAUSTED
        assert server.store.tier_bytes() == before
        assert words_of(raw.ask(kept.product())) == {1024}


def test_an_upload_does_not_push_what_is_in_use_off_the_device():
    engine, loads = WatchedEngine(), []
    load = engine.load
    engine.load = lambda matrix: loads.append(matrix[0, 0, 0]) or load(matrix)
    with TappedServer(engine, device_memory="2MiB") as server, RawStream(server.address) as raw:
        used = mebibyte(1).upload(raw)
        for value in (2, 3, 4):
            mebibyte(value).upload(raw)
        raw.ask(used.product())
    assert loads.count(1) == 1


def test_half_an_upload_is_never_served_and_its_room_comes_back():
    matrix = mebibyte(1)
    with TappedServer() as server:
        with RawStream(server.address) as uploading, RawStream(server.address) as other:
            uploading.ask(matrix.part)
            assert server.store.tenant_bytes("local") == MIB
            assert other.ask(matrix.product()).missing
            assert uploading.ask(matrix.product()).missing
        until(lambda: server.store.tier_bytes() == EMPTY)
        assert server.store.tenant_bytes("local") == 0


def test_a_stalled_upload_is_ended_and_its_room_comes_back():
    with TappedServer(idle_seconds=0.5) as server, RawStream(server.address) as stalled:
        stalled.ask(mebibyte(1).part)
        assert stalled.refusal() == StatusCode.CANCELLED
        until(lambda: server.store.tier_bytes() == EMPTY and not metric(server, "streams"))


def test_uploads_in_progress_count_against_the_quota_and_are_worth_waiting_for():
    tenants, tokens = tenants_with_tokens(a={"stored_bytes": MIB})
    with TappedServer(tenants=tenants) as server, RawStream(server.address, tokens["a"]) as first:
        for final in (False, True):
            first.ask(mebibyte(1).part)
            with RawStream(server.address, tokens["a"]) as second:
                assert second.refusal(mebibyte(2).part) == StatusCode.RESOURCE_EXHAUSTED
                assert (DO_NOT_RETRY in second.call.trailing_metadata()) == final


def test_a_quota_refuses_at_once_and_the_clients_other_calls_go_on(rng):
    tenants, tokens = tenants_with_tokens(a={"stored_bytes": "100KiB"})
    w, x = gaussian(rng, 8, 8), gaussian(rng, 8)
    with (
        TappedServer(tenants=tenants) as server,
        server.connect(level=0, token=tokens["a"]) as client,
        ThreadPoolExecutor() as pool,
    ):
        matrix = client.upload(w)
        calls = [pool.submit(matrix, x) for _ in range(50)]
        with pytest.raises(UnavailableError, match=r"192\.0 KiB is over this tenant's quota"):
            client.upload(gaussian(rng, 256, 256))
        assert all(relative_error(call.result(), x @ w.T) < 1e-4 for call in calls)
        assert client.stats.retries == 0


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (part(1 << 20, 1 << 20, 8), StatusCode.RESOURCE_EXHAUSTED),  # the quota
        (part(1 << 15, 1 << 15), StatusCode.RESOURCE_EXHAUSTED),  # the device
        (part(1 << 30, 1), StatusCode.INVALID_ARGUMENT),
        (part(2, 2, rows=3), StatusCode.INVALID_ARGUMENT),
        (b"\x0a\xff", StatusCode.INVALID_ARGUMENT),
    ],
    ids=["quota", "device", "shape", "part", "noise"],
)
def test_what_is_too_large_or_malformed_is_refused_before_it_is_allocated(message, code):
    with TappedServer(device_memory="64MiB") as server, RawStream(server.address) as raw:
        tracemalloc.start()
        try:
            assert raw.refusal(message) == code
            assert tracemalloc.get_traced_memory()[1] < 16 * MIB
        finally:
            tracemalloc.stop()
        until(lambda: server.store.tier_bytes() == EMPTY)


def test_a_few_bytes_cannot_ask_for_gigabytes_of_padding(server):
    with RawStream(server.address) as raw:
        matrix = Filled(1, 2, 1).upload(raw)
        product = pb.Product(
            matrix=matrix.id, rows=4_000_000, word_bytes=8, reply_bytes=8, pad_key=bytes(32)
        )
        message = pb.Request(product=product).SerializeToString()
        assert raw.refusal(message) == StatusCode.INVALID_ARGUMENT


def test_unused_matrices_expire_and_a_client_that_returns_restores_them(rng):
    w, x = gaussian(rng, 8, 8), gaussian(rng, 8)
    with TappedServer(expire_seconds=0.5) as server, server.connect(level=2) as client:
        matrix = client.upload(w)
        wanted = matrix(x)
        until(lambda: server.store.tier_bytes() == EMPTY)
        np.testing.assert_array_equal(matrix(x), wanted)


def test_a_matrix_that_two_clients_uploaded_stays_until_both_let_go(rng):
    w = gaussian(rng, 8, 8)
    with TappedServer() as server:
        with server.connect(level=0) as staying:
            matrix = staying.upload(w)
            with server.connect(level=0) as leaving:
                same = leaving.upload(w)
                assert server.store.tenant_bytes("local") == 4096
                same(w)
            matrix(w)
            assert staying.stats.retries == 0
        assert server.store.tier_bytes() == EMPTY


def test_running_out_of_memory_fails_one_call_at_most(rng):
    engine, failures = WatchedEngine(), []

    def fail(_):
        if failures:
            raise failures.pop()

    engine.before_product = fail
    w, x = gaussian(rng, 8, 8), gaussian(rng, 8)
    with TappedServer(engine) as server, server.connect(level=0) as client:
        matrix = client.upload(w)
        wanted = matrix(x)
        failures[:] = [torch.OutOfMemoryError()]  # emptying the device cures this one
        np.testing.assert_array_equal(matrix(x), wanted)
        failures[:] = [torch.OutOfMemoryError(), torch.OutOfMemoryError()]
        with pytest.raises(UnavailableError, match="ran out of memory"):
            matrix(x)
        np.testing.assert_array_equal(matrix(x), wanted)
        assert client.stats.retries == 0


def test_the_accounts_balance_after_uploads_products_and_expiry_at_once():
    with TappedServer(device_memory="4MiB", host_memory="2MiB") as server:

        def churn(seed):
            random = np.random.default_rng(seed)
            with RawStream(server.address) as raw:
                for value in random.integers(1, 6, 12).tolist():
                    matrix = mebibyte(value).upload(raw)
                    reply = raw.ask(matrix.product())
                    assert reply.missing or words_of(reply) == {1024 * value}
                    if value == 1:
                        server.store.expire(0)
                    server.store.release("local", mebibyte(value % 3).id)

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(churn, range(6)))
        server.store.expire(0)
        assert server.store.tier_bytes() == EMPTY
        assert server.store.tenant_bytes("local") == 0


SEED = bytes(32)


@pytest.mark.parametrize(
    ("values", "fields"),
    [
        (0, {"seed": b"short"}),
        (44, {"seed": SEED}),  # both
        (0, {}),  # neither
        (36, {"value_bytes": 9}),
        (0, {"seed": SEED, "outputs": 4096, "rows": 4096, "inputs": 2048, "columns": 2048}),
    ],
)
def test_a_bad_seeded_part_is_refused(server, values, fields):
    shape = {"outputs": 2, "inputs": 2, "value_bytes": 11, "rows": 2, "columns": 2}
    request = pb.Request(values=bytes(values), part=pb.MatrixPart(**shape | fields))
    with RawStream(server.address) as stream:
        assert stream.refusal(request.SerializeToString()) == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    "fields",
    [
        {"seeded": pb.SeededRows(seed=b"short")},
        {"seeded": pb.SeededRows(seed=SEED, first_row=2**32 - 1)},
        {"seeded": pb.SeededRows(seed=SEED), "word_bytes": 11, "reply_bytes": 11},
        {"seeded": pb.SeededRows(seed=SEED), "reply_bytes": 4},
    ],
)
def test_a_bad_seeded_product_is_refused(server, fields):
    with RawStream(server.address) as stream:
        usual = {"matrix": Filled().upload(stream).id, "rows": 1, "word_bytes": 8, "reply_bytes": 8}
        request = pb.Request(product=pb.Product(**usual | fields))
        assert stream.refusal(request.SerializeToString()) == grpc.StatusCode.INVALID_ARGUMENT
