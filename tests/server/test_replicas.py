"""Two servers behind nginx, with the configuration in docker/."""

import contextlib
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.harness import gaussian, relative_error
from support.rig import PATIENCE, ROOT, Deployment, HeldRows, free_port, scrape, tool, until
from veilmul import UnavailableError

pytestmark = pytest.mark.slow

BUFFERS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@contextlib.contextmanager
def nginx(folder, replicas):
    port, site = free_port(), (ROOT / "docker/nginx.conf").read_text()
    site = site.replace("listen 7443", f"listen 127.0.0.1:{port}")
    site = site.replace("/etc/veilmul", str(folder))
    for number, replica in enumerate(replicas, 1):
        site = site.replace(f"replica-{number}:7443", replica.address)
    paths = "".join(f"{kind}_temp_path {kind};" for kind in BUFFERS)
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}\n"
        f"http {{ access_log off; {paths}\n{site} }}"
    )
    command = [tool("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]

    def listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command) as process:
        try:
            until(listening)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def load(replica, name):
    return scrape(replica.logged("serving")["metrics"])[name,]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "drained"])
def test_a_job_outlives_the_replica_that_it_runs_on(tmp_path, rng, monkeypatch, capfd, number):
    deployment, flags = Deployment(tmp_path), ("--metrics-listen", "127.0.0.1:0")
    w, x = gaussian(rng, 512, 1024), gaussian(rng, 4096, 1024)
    with (
        deployment.serve(*flags) as one,
        deployment.serve(*flags) as two,
        nginx(tmp_path, [one, two]) as address,
        deployment.connect(address, timeout=20) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        assert len({client.status().deployment for _ in range(4)}) == 1
        matrix = client.upload(w)
        wanted = matrix(x)
        assert relative_error(wanted, x @ w.T) < 1e-3
        # The upload went to one replica. Streams that land on the other restore it there.
        for found in pool.map(matrix, [x[:256]] * 8):
            np.testing.assert_array_equal(found, wanted[:256])
        # Retries would hide a healthy replica that hangs up on nginx.
        assert "[error]" not in capfd.readouterr().err
        before = {replica: load(replica, "batch_rows_sum") for replica in (one, two)}
        assert all(before.values())

        held, retries = HeldRows(monkeypatch), client.stats.retries
        job = pool.submit(matrix, x)
        assert held.reached.wait(PATIENCE)
        victim = max(before, key=lambda replica: load(replica, "batch_rows_sum") - before[replica])
        victim.popen.send_signal(number)
        victim.logged("draining") if number == signal.SIGTERM else victim.wait()
        held.resume.set()
        np.testing.assert_array_equal(job.result(), wanted)
        if number == signal.SIGTERM:
            assert victim.wait() == 0
        else:
            assert client.stats.retries > retries
        np.testing.assert_array_equal(matrix(x[:256]), wanted[:256])

        for replica in (one, two):
            replica.popen.kill()
            replica.wait()
        client._session.link.timeout = 1
        with pytest.raises(UnavailableError, match="no progress"):
            matrix(x[0])
