"""Settings, health, reflection, metrics, logs and `veilmul status`, through the real commands."""

import json
import os
import re
import signal
from types import SimpleNamespace

import pytest

import veilmul
from support.harness import TappedServer, gaussian
from support.rig import BIN, ROOT, Deployment, free_port, run, scrape, tool
from veilmul import InputError, UnavailableError
from veilmul_server.runtime.metrics import Metrics
from veilmul_server.settings import ServerSettings, load_settings

SIDE_PORTS = "--health-listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """Stopped by SIGTERM at the end, when all that these tests made it log is checked."""
    deployment = Deployment(tmp_path_factory.mktemp("deployment"))
    environment = {**os.environ, "VEILMUL_DEVICE_MEMORY": "1GiB", "VEILMUL_HOST_MEMORY": "1GiB"}
    with deployment.serve(*SIDE_PORTS, "--host-memory", "2GiB", env=environment) as server:
        yield SimpleNamespace(deployment=deployment, server=server, **server.logged("serving"))
        with deployment.connect(server.address) as idle:
            idle.upload([[2.0]])([3.0])
            server.popen.send_signal(signal.SIGTERM)
            assert server.wait() == 0
        assert [json.loads(line)["message"] for line in server.lines][-1] == "stopped"
        assert "vm_" not in "".join(server.lines)


def test_flags_outrank_variables_which_outrank_the_file(tmp_path, monkeypatch):
    (tmp_path / "bundles").mkdir()
    config = tmp_path / "server.toml"
    config.write_text('queue_limit = 1\nmax_streams = 1\ndisk_space = "1 GB"\nmodels = "bundles"')
    monkeypatch.setenv("VEILMUL_QUEUE_LIMIT", "2")
    monkeypatch.setenv("VEILMUL_MAX_STREAMS", "2")
    settings = load_settings(config, {"queue_limit": "3"})
    assert (settings.queue_limit, settings.max_streams, settings.disk_space) == (3, 2, 10**9)
    assert settings.models == tmp_path / "bundles"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("lisen = 1", "'lisen' is not a setting"),
        ("listen = 7443", "listen: "),
        ("listen", "cannot read the config file"),
        ('host_memory = "lots"', "host_memory: it must be a number of bytes"),
        ("drain_seconds = inf", "drain_seconds: "),
        ('tenants = "gone.json"', "tenants: "),
        ('ray = "127.0.0.1:1"\ndevice = "cuda:1"', "cannot name one"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, line, complaint):
    (tmp_path / "server.toml").write_text(line)
    with pytest.raises(InputError, match=complaint):
        load_settings(tmp_path / "server.toml", {})


def test_a_bad_flag_gets_one_line():
    done = run(BIN / "veilmul-server", "--insecure", "--queue-limit", "many", status=2)
    assert re.fullmatch("error: queue_limit: .*\n", done.stderr)
    done = run(BIN / "veilmul-server", "--config", "server.toml", "token", "list", status=2)
    assert done.stderr == "error: put the options after `token`, not before it\n"


def test_a_start_that_fails_leaves_no_port_open(server):
    listen = f"127.0.0.1:{free_port()}"
    with pytest.raises(InputError, match="cannot listen"):
        TappedServer(listen=listen, metrics_listen=server.address)
    TappedServer(listen=listen).stop()


def test_the_manual_has_every_setting_and_metric():
    manual = (ROOT / "docs/operations.md").read_text()
    metrics = [family.name for family in Metrics().registry.collect() if "veilmul" in family.name]
    assert [
        name for name in [*ServerSettings.model_fields, *metrics] if f"`{name}" not in manual
    ] == []


def test_metrics_count_what_happened(live, rng):
    before = scrape(live.metrics)
    with pytest.raises(UnavailableError):
        veilmul.connect(live.address, ca=live.deployment.ca, token="vm_wrong")
    with live.deployment.connect(live.address, level=0) as client:
        matrix = client.upload(gaussian(rng, 100, 200))
        matrix(gaussian(rng, 7, 200))
        after = scrape(live.metrics)
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    assert grown["requests_total", "UNAUTHENTICATED", "Describe"] == 1
    assert grown["requests_total", "OK", "Compute"] == 2
    assert grown["batch_rows_sum",] == 7
    assert grown["queue_seconds_count",] == grown["compute_seconds_count",] == 1
    assert grown["received_bytes_total",] == pytest.approx(100 * 200 * 3 + 7 * 200 * 5, abs=200)
    assert grown["sent_bytes_total",] == pytest.approx(7 * 100 * 5, abs=200)
    assert grown["stored_bytes", "host"] == 100 * 200 * 3
    assert 0 < grown["stored_bytes", "device"] < after["device_memory_bytes",]
    assert (after["budget_bytes", "device"], after["budget_bytes", "host"]) == (2**30, 2**31)


def test_logs_name_the_tenant_and_stay_json_whatever_a_client_sends(live):
    with pytest.raises(UnavailableError):
        veilmul.connect(live.address, insecure=True, token=live.deployment.token)
    live.deployment.connect(live.address, level=0, user='a"\nb').close()
    assert live.server.logged("client connected")["tenant"] == "acme"
    assert all(json.loads(line)["level"] for line in live.server.lines)


def test_status_and_health_commands(live):
    reach = "--server", live.address, "--ca", live.deployment.ca
    environment = {**os.environ, "VEILMUL_TOKEN": live.deployment.token}
    printed = run(BIN / "veilmul", "status", *reach, env=environment).stdout
    assert re.search(r"Veilmul \d+\.\d+.*\ndevice +.+ engine\nload +\d+% busy, 0 waiting", printed)
    assert "UNAUTHENTICATED" in run(BIN / "veilmul", "status", *reach, status=1).stderr
    run(BIN / "veilmul-server", "health", live.health)
    assert "does not answer" in run(BIN / "veilmul-server", "health", live.address, status=1).stderr


@pytest.mark.slow
def test_grpcurl_finds_and_calls_the_services(live):
    grpcurl = tool("grpcurl")
    known = grpcurl, "-cacert", live.deployment.ca
    assert "Unauthenticated" in run(*known, live.address, "list", status=1).stderr
    known += "-H", f"authorization: Bearer {live.deployment.token}", live.address
    services = run(*known, "list").stdout.split()
    assert {"grpc.health.v1.Health", "veilmul.v1.Veilmul"} < set(services)
    for service in services:
        assert "rpc " in run(*known, "describe", service).stdout
    assert json.loads(run(*known, "veilmul.v1.Veilmul/Describe").stdout)["protocol"] == 2
    for reach in (known, (grpcurl, "-plaintext", live.health)):
        assert json.loads(run(*reach, "grpc.health.v1.Health/Check").stdout)["status"] == "SERVING"
