"""Things going wrong around a call. Each ends in the right result or a clear error."""

import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import veilmul
from support import zoo
from support.harness import TappedServer, assert_no_pad_twice, gaussian, relative_error
from veilmul.embedded import EmbeddedServer


class Unlucky:
    """A server that fails at its n-th request, before or after acting on it."""

    def __init__(self, fault, at, after):
        self.server, self.products, self.struck = TappedServer(), [], False
        self._fault, self._at, self._after = fault, at, after
        self._count, self._resume, self._restart = itertools.count(), threading.Event(), None
        contexts = threading.local()

        def on_request(seen, context):
            contexts.current = context
            self.products += [seen] * seen.request.HasField("product")
            self._tick(context, after=False)

        self.server.tap.on_request = on_request
        self.server.tap.on_reply = lambda _, reply: (
            self._tick(contexts.current, after=True) or [reply]
        )

    def _tick(self, context, after):
        if after != self._after or next(self._count) != self._at:
            return
        self.struck = True
        if self._fault == "stalled":
            self._resume.wait(60)
        context.cancel()
        if self._fault == "killed":
            self._restart = threading.Thread(target=self._replace)
            self._restart.start()

    def _replace(self):
        self.server.stop()
        self.server = TappedServer(listen=self.server.address, tap=self.server.tap)

    def stop(self):
        self._resume.set()
        if self._restart:
            self._restart.join()
        self.server.stop()


@pytest.mark.parametrize("fault", ["killed", "stalled", "cut off"])
@pytest.mark.parametrize(("level", "pads"), [(2, "lattice"), (3, "precomputed")])
def test_a_server_that_fails_at_every_stage(rng, long, fault, level, pads):
    """The requests are an upload's parts, then any of a hint, then a product's chunks."""
    outputs, inputs, rows = (4, 144, 4000) if level == 2 else (4, 40, 128)
    w, x = gaussian(rng, outputs, inputs), np.zeros((rows, inputs), np.float32)
    x[-1] = 1
    stages = itertools.product(range(20), (False, True) if long else (fault == "cut off",))
    for at, after in stages if long or fault != "stalled" else [(0, False), (2, True), (5, False)]:
        unlucky = Unlucky(fault, at, after)
        try:
            with unlucky.server.connect(
                level=level, timeout=1 if fault == "stalled" else 60
            ) as client:
                for attempt in itertools.count():
                    try:
                        y = client.upload(w, pads=pads)(x)
                        break
                    except veilmul.UnavailableError as error:
                        assert fault == "stalled"
                        assert "no progress" in str(error)
                        assert attempt < 10
        finally:
            unlucky.stop()
        assert not y[:-1].any()
        assert relative_error(y[-1], w.sum(axis=1)) < 1e-3
        hint_bytes = 8 if pads == "lattice" else None
        masked = [s for s in unlucky.products if s.request.product.reply_bytes != hint_bytes]
        assert_no_pad_twice(masked, rows)
        if not unlucky.struck:
            break
    assert at >= 5


def script_on(server, body, **options):
    start = f"""
import numpy as np, veilmul
client = veilmul.connect({server.address!r}, insecure=True, level=2)
"""
    return subprocess.Popen([sys.executable, "-c", start + body], text=True, stdout=-1, **options)


@pytest.mark.slow
def test_a_full_disk(tmp_path):
    """A limit on file size stands in for it: writes fail with an OSError, as they would."""
    zoo.publish(zoo.small(), tmp_path / "models" / "small")
    body = f"""
import os, resource, signal
root = client.models()[0].root
client.upload(np.ones((2, 2), "f4"))(np.ones(2))
client.model("small", root=root)(np.ones((1, 6)))  # so that Numba has nothing left to cache
os.environ["VEILMUL_HOME"] = {str(tmp_path / "home")!r}
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
for limit, act in [
    (100, lambda: client.upload(np.ones((1000, 1000), "f4"))),
    # Room for a pin, but not for a cache.
    (100, lambda: client.model("small", root=root)(np.ones((1, 6))).shape),
    (10, lambda: veilmul.connect(client.address, insecure=True)),
    ({resource.RLIM_INFINITY}, lambda: veilmul.connect(client.address, insecure=True).closed),
]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, {resource.RLIM_INFINITY}))
    try:
        print(act())
    except veilmul.VeilmulError as error:
        print(error)
"""
    with TappedServer(models=tmp_path / "models") as host:
        upload, model, no_key, key = script_on(host, body).communicate()[0].splitlines()
    assert "point TMPDIR elsewhere" in upload
    assert model == "torch.Size([1, 2])"
    assert "cannot use the key file" in no_key
    assert key == "False"  # no half-written key was left


def test_ctrl_c_in_mid_call_leaves_the_client_usable(server, long):
    body = """
matrix = client.upload(np.eye(64, dtype="f4") + 1, pads="lattice")
endless = np.broadcast_to(np.float32(0), (2_000_000, 64))
matrix(endless[:9])
while True:
    try:
        print("calling", flush=True)
        matrix(endless)
        print("finished", flush=True)
    except KeyboardInterrupt:
        print(matrix(np.ones(64)).round().max(), flush=True)
"""
    with script_on(server, body) as child:
        try:
            for delay in np.random.default_rng(0).uniform(0, 0.05, 20 if long else 3):
                assert child.stdout.readline() == "calling\n"
                server.tap.record()
                while len(server.tap.seen) < 2:
                    time.sleep(0.001)
                time.sleep(delay)
                child.send_signal(signal.SIGINT)
                assert child.stdout.readline() == "65.0\n"
                assert_no_pad_twice(server.tap.products, 2)
        finally:
            child.kill()


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_behind():
    script = """
import numpy as np, veilmul
matrix = veilmul.local(dealer=True).upload(np.ones((64, 64), "f4"))
print(flush=True)
while True:
    matrix(np.ones((5000, 64)))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=-1, stderr=-1, text=True) as child:
        child.stdout.readline()
        servers = psutil.Process(child.pid).children()
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=60)[1].rstrip().endswith("KeyboardInterrupt")
    assert len(servers) == 2
    assert not any(process.is_running() for process in servers)


def double(endpoint, value):
    with veilmul.connect(**vars(endpoint), level=2, timeout=20) as client:
        return round(float(client.upload([[2.0]])([value])[0]))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_connect_for_themselves(server, method):
    endpoint = veilmul.Endpoint(server.address, insecure=True)
    with server.connect() as client, multiprocessing.get_context(method).Pool(1) as pool:
        matrix = client.upload([[2.0]])
        with pytest.raises(TypeError, match="cannot be copied"):
            pool.apply(matrix, ([1.0],))
        assert pool.starmap(double, [(endpoint, 3.0), (endpoint, 4.0)]) == [6, 8]


def test_a_forked_worker_of_a_busy_client_is_refused_and_does_not_harm_it(long):
    script = f"""
import multiprocessing, sys, threading, numpy as np, veilmul
from veilmul.embedded import EmbeddedServer

def work(value):
    try:
        with server.connect(level=2, timeout=5) as own:
            return round(float(own.upload([[2.0]])([value])[0])) == 2 * value
    except veilmul.VeilmulError as error:
        return str(error)

def keep_busy():
    while not done.is_set():
        wrong.extend(matrix(np.ones((100, 1)))[:, 0].round() != 3)

with EmbeddedServer() as server, server.connect(level=2) as client:
    matrix, done, wrong = client.upload([[3.0]]), threading.Event(), []
    assert work(1) is True
    (busy := threading.Thread(target=keep_busy, daemon=True)).start()
    for _ in range({50 if long else 5}):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            results = pool.map_async(work, range(4)).get(30)
            assert all("forkserver" in str(result) for result in results), results
    assert busy.is_alive()
    done.set()
    busy.join()
    assert wrong and not any(wrong)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_forks_may_connect_before_the_first_client_and_never_hang_after_the_last(server, long):
    script = f"""
import os, veilmul

REFUSED = 7

def work():
    with veilmul.connect({server.address!r}, insecure=True, level=2) as client:
        return round(float(client.upload([[2.0]])([3.0])[0]))

def in_a_fork(job):
    if not (child := os.fork()):
        try:
            os._exit(job())
        except veilmul.VeilmulError as error:
            os._exit(REFUSED if "forkserver" in str(error) else 1)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

assert in_a_fork(work) == 6
for _ in range({5000 if long else 1000}):
    assert work() == 6
    assert in_a_fork(lambda: 0) == 0
assert in_a_fork(work) == REFUSED
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300 if long else 90
    )
    assert done.returncode == 0, done.stderr[-2000:]


def soak_client(endpoint, seed, until, failures):
    rng = np.random.default_rng(seed)
    try:
        while time.monotonic() < until:
            with veilmul.connect(**vars(endpoint), level=seed % 4, timeout=300) as client:
                w = gaussian(rng, *rng.integers(33, 130, 2))
                matrix = client.upload(w, pads="lattice" if seed % 8 == 2 else "precomputed")
                for rows in rng.integers(1, 64, 40):
                    x = gaussian(rng, rows, w.shape[1])
                    assert relative_error(matrix(x), x @ w.T) < 1e-3
    except Exception as error:
        failures.append(error)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_32_clients_get_no_wrong_result_and_memory_stays_flat(long):
    # The server's heaps take about a minute to reach their size, and a leak shows only after that.
    seconds, failures, sizes = 600 if long else 120, [], []
    with EmbeddedServer() as server:
        sides = psutil.Process(os.getpid()), psutil.Process(server.process.pid)
        until = time.monotonic() + seconds
        clients = [
            threading.Thread(target=soak_client, args=(server.endpoint, seed, until, failures))
            for seed in range(32)
        ]
        for client in clients:
            client.start()
        while time.monotonic() < until:
            sizes.append([side.memory_info().rss >> 20 for side in sides])
            time.sleep(seconds / 120)
        for client in clients:
            client.join()
    assert not failures
    _, _, middle, _, last = (np.median(part, axis=0) for part in np.array_split(sizes, 5))
    print(f"MiB in client and server: {middle} in the middle, {last} at the end")
    assert (last < 1.1 * middle + 32).all()
