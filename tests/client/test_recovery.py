"""Stopping, crashing and coming back, as the SDK sees them."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import grpc
import numpy as np
import pytest

from support.harness import MODES, TappedServer, gaussian, relative_error
from support.rig import PATIENCE, Deployment, HeldRows, WatchedEngine, free_port, metric, until
from veilmul import UnavailableError
from veilmul_common.protocol.network import Address
from veilmul_server.cli.probe import require_serving


@pytest.mark.parametrize(("level", "pads"), MODES)
def test_after_a_restart_the_same_call_gives_the_same_bits(rng, level, pads):
    w, x = gaussian(rng, 8, 16), gaussian(rng, 3, 16)
    with TappedServer() as first, first.connect(level=level) as client:
        matrix = client.upload(w, pads=pads)
        wanted = matrix(x)
        first.stop()
        with TappedServer(listen=first.address):
            np.testing.assert_array_equal(matrix(x), wanted)


def test_an_upload_that_is_cut_is_sent_again_whole(server, rng):
    w, x = gaussian(rng, 1024, 1024), gaussian(rng, 1024)
    server.tap.record()
    server.tap.on_request = lambda _, context: len(server.tap.seen) == 2 and context.cancel()
    with server.connect(level=0) as client:
        assert relative_error(client.upload(w)(x), x @ w.T) < 2e-4
        assert client.stats.retries == 1


@pytest.mark.parametrize(("level", "pads"), MODES)
def test_an_empty_message_before_a_failure_is_not_a_wrong_answer(server, rng, level, pads):
    """gRPC now and then makes one up, as it reports a proxy's error page."""
    w, x, contexts = gaussian(rng, 8, 16), gaussian(rng, 3, 16), []

    def fail_once(*_):
        server.tap.reset()
        yield b""
        contexts[0].abort(grpc.StatusCode.UNAVAILABLE, "bad gateway")

    with server.connect(level=level) as client:
        matrix = client.upload(w, pads=pads)
        wanted = matrix(x)
        server.tap.on_request = lambda _, context: contexts.append(context)
        server.tap.on_reply = fail_once
        np.testing.assert_array_equal(matrix(x), wanted)
        assert client.stats.retries == 1


def test_a_server_that_keeps_losing_the_matrix_and_the_stream_is_given_up_on(server):
    def lose_or_cut(seen, context):
        if seen.request.HasField("product"):
            server.store.expire(0)
            if len(server.tap.products) % 2 == 0:
                context.cancel()

    with server.connect(level=0) as client:
        matrix = client.upload([[2.0]], precision="standard")
        server.tap.record()
        server.tap.on_request = lose_or_cut
        with pytest.raises(UnavailableError, match="keeps losing the matrix"):
            matrix([1.0])


def test_a_server_that_stays_away_gives_unavailable():
    with TappedServer() as server, server.connect(level=0, timeout=1) as client:
        matrix = client.upload([[2.0]])
        server.stop()
        with pytest.raises(UnavailableError, match="no progress for 1 s"):
            matrix([1.0])


def test_failures_and_silence_share_one_deadline(server, monkeypatch):
    resume, tries = threading.Event(), []

    def stall_then_cut_then_hang(_, context):
        tries.append(context)
        resume.wait(0.5 if len(tries) == 1 else PATIENCE)
        context.cancel()

    with server.connect(level=0, timeout=2) as client:
        matrix, link, allowed = (
            client.upload([[2.0]], precision="standard"),
            client._session.link,
            [],
        )
        stream = link.stream
        monkeypatch.setattr(link, "stream", lambda left: allowed.append(left) or stream(left))
        server.tap.on_request = stall_then_cut_then_hang
        with pytest.raises(UnavailableError, match="no progress for 2 s"):
            matrix([1.0])
        resume.set()
    assert allowed[0] is None
    assert all(left < 1.6 for left in allowed[1:])


def test_streams_that_the_server_ended_as_idle_cost_no_retry():
    with TappedServer(idle_seconds=0.5) as server, server.connect(level=0) as client:
        matrix = client.upload([[2.0]])
        until(lambda: all(stream.ended for stream in client._session.link._idle))
        retries = client.stats.retries
        np.testing.assert_allclose(matrix([3.0]), [6.0])
        assert client.stats.retries == retries


def test_a_drain_turns_new_clients_away_and_finishes_the_running_job(rng, monkeypatch):
    monkeypatch.setattr("veilmul_server.server._QUIET_SECONDS", 0.01)
    w, x, engine = gaussian(rng, 4, 256), gaussian(rng, 65536, 256), WatchedEngine()
    with (
        TappedServer(engine, health_listen="127.0.0.1:0") as server,
        server.connect(level=0) as client,
        ThreadPoolExecutor() as pool,
    ):
        matrix, health = client.upload(w), Address.parse(server.health_address)
        require_serving(health)
        engine.free.clear()
        held = HeldRows(monkeypatch)
        job = pool.submit(matrix, x)
        until(lambda: metric(server, "queue_depth"))
        drained = pool.submit(server.drain)
        until(lambda: server._grpc._state.stage.name == "GRACE")
        with pytest.raises(UnavailableError, match="is not serving"):
            require_serving(health)
        with pytest.raises(UnavailableError, match="cannot connect"):
            server.connect()
        engine.free.set()
        assert held.reached.wait(PATIENCE)
        assert not wait([drained], timeout=0.5).done  # though the client has paused
        held.resume.set()
        assert relative_error(job.result(), x @ w.T) < 1e-4
        drained.result(PATIENCE)


def test_a_drain_has_a_limit():
    engine = WatchedEngine()
    with (
        TappedServer(engine, drain_seconds=0.2) as server,
        server.connect(level=0, timeout=1) as client,
        ThreadPoolExecutor() as pool,
    ):
        matrix = client.upload([[2.0]])
        engine.free.clear()
        job = pool.submit(matrix, [1.0])
        until(lambda: engine.batches)
        pool.submit(server.drain).result(PATIENCE / 2)
        engine.free.set()
        assert isinstance(job.exception(), UnavailableError)


@pytest.mark.slow
def test_a_job_outlives_a_kill_and_a_restart(tmp_path, rng, monkeypatch):
    deployment, port = Deployment(tmp_path), free_port()
    w, x = gaussian(rng, 64, 1024), gaussian(rng, 4096, 1024)
    with deployment.serve(port=port) as first, deployment.connect(first.address) as client:
        matrix = client.upload(w)
        wanted, held = matrix(x), HeldRows(monkeypatch)
        with ThreadPoolExecutor() as pool:
            job = pool.submit(matrix, x)
            assert held.reached.wait(PATIENCE)
            first.popen.kill()
            first.wait()
            held.resume.set()
            with deployment.serve(port=port):
                np.testing.assert_array_equal(job.result(), wanted)
        assert client.stats.retries


@pytest.mark.slow
def test_a_frozen_server_gives_unavailable_and_serves_again_when_it_thaws(tmp_path):
    deployment = Deployment(tmp_path)
    with deployment.serve() as server, deployment.connect(server.address, timeout=3) as client:
        matrix = client.upload([[2.0]])
        server.popen.send_signal(signal.SIGSTOP)
        time.sleep(0.5)  # a signal takes a moment to reach every thread
        with pytest.raises(UnavailableError, match="no progress for 3 s"):
            matrix([1.0])
        server.popen.send_signal(signal.SIGCONT)
        np.testing.assert_allclose(matrix([3.0]), [6.0])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_during_start_up_ends_the_server_cleanly(tmp_path, number):
    with Deployment(tmp_path).serve() as server:
        until(lambda: "libtorch" in Path(f"/proc/{server.popen.pid}/maps").read_text())
        server.popen.send_signal(number)
        assert server.wait() == 0
        assert "Traceback" not in "".join(server.lines)
