"""Sharding over a real Ray cluster of two nodes.

Ray looks for outside addresses, so each test runs again by itself in a network namespace that has
only loopback, and in a process namespace that takes the whole cluster with it when it ends.
"""

import functools
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from support import zoo
from support.harness import (
    MODES,
    TappedServer,
    gaussian,
    listed_model,
    relative_error,
    shared_engine,
)
from support.rig import BIN, PATIENCE, Deployment, HeldRows, run, until
from veilmul_common.protocol.geometry import Geometry

pytestmark = pytest.mark.slow

NODE = {
    "node_ip_address": "127.0.0.1",
    "num_cpus": 0,
    "object_store_memory": 200 << 20,
    "include_dashboard": False,
}


def isolated(test):
    @functools.wraps(test)
    def run_inside(request, **fixtures):
        if "INSIDE_RAY_NAMESPACE" in os.environ:
            return test(request, **fixtures)
        unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        unshare += ["--map-root-user"] if os.geteuid() else []
        script = 'ip link set lo up && "$@"; exit $?'
        inner = sys.executable, "-m", "pytest", "-mslow", "--timeout=400", request.node.nodeid
        with tempfile.TemporaryDirectory() as folder:  # pytest's are too long for Ray's sockets
            settings = {
                "INSIDE_RAY_NAMESPACE": "1",
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # a cluster on loopback
                "RAY_memory_monitor_refresh_ms": "0",  # others' use of memory must kill no worker
                "RAY_TMPDIR": folder,
            }
            options = {"env": os.environ | settings, "cwd": request.config.rootpath}
            run(*unshare, "sh", "-c", script, "sh", *inner, **options)
        return None

    return run_inside


def two_nodes(request, **resources):
    from ray import cluster_utils, shutdown

    cluster = cluster_utils.Cluster(shutdown_at_exit=False)
    request.addfinalizer(cluster.shutdown)
    request.addfinalizer(shutdown)  # first: Ray ends a process whose cluster has gone
    for _ in range(2):
        cluster.add_node(**NODE, **resources)
    return cluster


def workers():
    def is_worker(process):
        return "".join(process.info["cmdline"] or []).startswith("ray::Shard")

    return list(filter(is_worker, psutil.process_iter(["cmdline"])))


@isolated
def test_the_engine_gives_one_devices_bits_and_outlives_a_node(request, rng, monkeypatch):
    from veilmul_server.engine import OperandLost, sharded

    # Ray's GPUs are only counts, so its placing is tested even where the workers fall to the CPU.
    cluster, single = two_nodes(request, num_gpus=1), shared_engine()
    engine = sharded.ShardedEngine(cluster.address, "auto")
    until(lambda: len({worker.ppid() for worker in workers()}) == 2)  # under different nodes
    monkeypatch.setattr(sharded, "_RUN_BYTES", 1000)

    def noise(*shape):
        return rng.integers(0, 256, shape, np.uint8)

    def assert_same(method, matrix, *arguments):
        found, wanted = (getattr(e, method)(e.load(matrix), *arguments) for e in (engine, single))
        np.testing.assert_array_equal(found, wanted)

    for outputs in (1, 2, 37, 300):
        assert_same("multiply", noise(outputs, 50, 3), noise(7, 50, 5), 5)
        assert_same("multiply", noise(outputs, 50, 8), noise(1, 50, 8), 5)
        assert_same("multiply", noise(outputs, 50, 11), noise(3, 50, 11), 11)
    for groups in (1, 3, 9):  # with 45 channels, groups straddle the shards
        geometry = Geometry(9, 45, groups, (7, 6), (3, 2), (2, 1), (1, 1), (1, 2))
        kernel, samples = noise(45, geometry.patch, 3), noise(2, geometry.inputs, 8)
        assert_same("convolve", kernel, samples, geometry, 6)

    forgotten = engine.load(noise(4, 4, 3))
    ghost = sharded.Sharded(forgotten.key, forgotten.runs)
    del forgotten
    with pytest.raises(OperandLost):  # the workers have freed it
        engine.multiply(ghost, noise(1, 4, 8), 8)

    w, x = gaussian(rng, 40, 30), gaussian(rng, 5, 30)
    with TappedServer(engine) as server, server.connect(timeout=3 * PATIENCE) as client:
        matrix = client.upload(w, hide=False)
        wanted = matrix(x)
        cluster.remove_node(next(iter(cluster.worker_nodes)))
        cluster.add_node(**NODE, num_gpus=1)
        np.testing.assert_array_equal(matrix(x), wanted)


@isolated
def test_the_command_shards_and_a_killed_worker_is_replaced(
    request, server, rng, tmp_path, monkeypatch
):
    cluster, deployment = two_nodes(request), Deployment(tmp_path / "config")
    zoo.publish(zoo.small(), tmp_path / "models" / "small")
    w, x = gaussian(rng, 101, 1024), gaussian(rng, 4096, 1024)
    with server.connect(level=0) as client:
        wanted = client.upload(w)(x)
    with deployment.serve("--ray", cluster.address, "--models", tmp_path / "models") as front:
        for level, pads in MODES:
            with deployment.connect(front.address, level=level) as client:
                found = client.upload(w, pads=pads)(x[:9])
            assert relative_error(found, wanted[:9]) == 0
        with deployment.connect(front.address, level=2, timeout=3 * PATIENCE) as client:
            assert client.status().device.startswith("2 × ")
            features = torch.from_numpy(gaussian(rng, 3, 6))
            local = zoo.small().module(features).detach()
            assert relative_error(listed_model(client, "small")(features), local) < 1e-3

            matrix = client.upload(w)
            held, victim = HeldRows(monkeypatch), until(workers)[0]
            with ThreadPoolExecutor() as pool:
                job = pool.submit(matrix, np.tile(x, (4, 1)))
                assert held.reached.wait(PATIENCE)
                victim.kill()
                held.resume.set()
                np.testing.assert_array_equal(job.result(), np.tile(wanted, (4, 1)))
            front.logged("a worker was replaced; loading its rows again")
            until(lambda: len(workers()) == 2)
            assert victim not in workers()
        front.popen.send_signal(signal.SIGTERM)
        assert front.wait() == 0
        assert all(line.startswith('{"time"') for line in front.lines), front.lines
    until(lambda: not workers())


@isolated
def test_a_cluster_that_is_not_there_gets_a_clear_error(request):
    done = run(BIN / "veilmul-server", "--insecure", "--ray", "127.0.0.1:6379", status=1)
    assert done.stderr.startswith("error: cannot join the Ray cluster at 127.0.0.1:6379")
