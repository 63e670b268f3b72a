"""TLS by default, plaintext only on loopback, and no hanging."""

import socket
import ssl
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import veilmul
from support.harness import shared_engine
from veilmul import InputError, UnavailableError
from veilmul_common.protocol.network import Address
from veilmul_server.identity.certificates import Authority
from veilmul_server.server import Server
from veilmul_server.settings import ServerSettings, load_settings


@pytest.fixture(scope="module")
def tls():
    authority = Authority()
    identity = authority.server(["127.0.0.1"])
    with Server(
        ServerSettings(listen="127.0.0.1:0"), engine=shared_engine(), identity=identity
    ) as server:
        yield server.address, authority.cert


def test_tls_with_a_ca_as_bytes_or_a_file(tls, tmp_path):
    address, ca = tls
    (tmp_path / "ca.pem").write_bytes(ca)
    for given in (ca, tmp_path / "ca.pem", str(tmp_path / "ca.pem")):
        with veilmul.connect(address, ca=given) as client:
            np.testing.assert_allclose(client.upload([[2.0]])([3.0]), [6.0])


def http2_frame(kind, payload=b"", flags=0):
    return len(payload).to_bytes(3) + bytes([kind, flags, 0, 0, 0, 0]) + payload


def test_a_peer_may_send_a_whole_window_right_behind_its_handshake(tls):
    """As nginx does: in TLS 1.3 the caller has the last word, and need not wait after it."""
    address, ca = Address.parse(tls[0]), tls[1]
    context = ssl.create_default_context(cadata=ca.decode())
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_alpn_protocols(["h2"])
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    peer = context.wrap_bio(incoming, outgoing, server_hostname=address.host)
    settings, ping, ignored = 4, 6, 0xFA

    def exchange(step):
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                connection.sendall(outgoing.read())
                assert incoming.write(connection.recv(1 << 16)), "the server hung up"

    with socket.create_connection((address.host, address.port), timeout=30) as connection:
        exchange(peer.do_handshake)  # its last message is still in `outgoing`
        peer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + http2_frame(settings))
        peer.write(4 * http2_frame(ignored, bytes(1 << 14)) + http2_frame(ping, b"anybody?"))
        received = b""
        while http2_frame(ping, b"anybody?", flags=1) not in received:
            received += exchange(peer.read)


def test_a_server_that_is_not_trusted_or_speaks_otherwise_is_refused(tls, server):
    address, _ = tls
    for target, options in [
        (address, {}),
        (address, {"ca": Authority().cert}),
        (address, {"insecure": True}),
        (server.address, {}),  # TLS is the default, and never falls back
    ]:
        with pytest.raises(UnavailableError, match="cannot connect"):
            veilmul.connect(target, **options)


@pytest.mark.parametrize("host", ["0.0.0.0", "gpu.example.com", "127.0.0.1.example.com", "[::]"])
def test_plaintext_is_refused_off_loopback_before_any_channel_opens(host, monkeypatch):
    monkeypatch.setattr("grpc.insecure_channel", None)
    with pytest.raises(InputError, match="only on loopback"):
        veilmul.connect(f"{host}:7443", insecure=True)
    with pytest.raises(InputError, match="only on loopback"):
        load_settings(None, {"listen": f"{host}:7443", "insecure": True})


def test_the_server_needs_tls_unless_told_otherwise():
    with pytest.raises(InputError, match="TLS needs --tls-cert"):
        Server(ServerSettings(listen="127.0.0.1:0"))


@pytest.mark.parametrize("address", ["", "host", "host:99999", "https://host:1", "a b:1", None])
def test_a_bad_address(address):
    with pytest.raises(InputError, match="expected an address"):
        veilmul.connect(address)


def test_a_port_in_use_is_refused(server):
    with pytest.raises(InputError, match="in use"):
        Server(ServerSettings(listen=server.address, insecure=True), engine=shared_engine())


def test_a_proxy_does_not_capture_loopback(server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        with server.connect(timeout=5) as client:
            assert not client.closed


def test_a_silent_server_times_out_and_the_client_recovers(server):
    resume = threading.Event()
    with server.connect(level=2, timeout=0.5) as client:
        matrix = client.upload([[2.0]])
        server.tap.on_request = lambda *_: resume.wait(30) and None
        with pytest.raises(UnavailableError, match=r"no progress for 0\.5 s"):
            matrix([1.0])
        resume.set()
        np.testing.assert_allclose(matrix([3.0]), [6.0])


def test_a_local_server_ends_with_its_client():
    before = set(psutil.Process().children())
    with veilmul.local() as client:
        (child,) = set(psutil.Process().children()) - before
        np.testing.assert_allclose(client.upload([[2.0]])([3.0]), [6.0])
    assert not child.is_running()


def test_a_local_server_ends_when_its_parent_is_killed():
    script = "import veilmul; client = veilmul.local(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1) as parent:
        parent.stdout.readline()
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()
    deadline = time.monotonic() + 20
    while child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_matrices_need_no_torch(server):
    script = f"""
import sys, veilmul
with veilmul.connect({server.address!r}, insecure=True) as client:
    client.upload([[1.0, 2.0]])([3.0, 4.0])
assert not {{"torch", "veilmul_server", "pandas"}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(("protocol", "older"), [(1, "the server"), (3, "this client")])
def test_a_server_of_another_protocol_gets_a_clear_error(server, monkeypatch, protocol, older):
    monkeypatch.setattr("veilmul_server.rpc.service.PROTOCOL_VERSION", protocol)
    message = f"with protocol {protocol}, and this client needs protocol 2. Upgrade {older}"
    with pytest.raises(veilmul.UnavailableError, match=message):
        server.connect()
