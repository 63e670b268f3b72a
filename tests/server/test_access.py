"""Tokens, certificates, tenants and the limits on their calls."""

import contextlib
import errno
import json
import re
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from typer.testing import CliRunner

import veilmul
from support.harness import TappedServer, gaussian, relative_error, shared_engine
from support.rig import Filled, RawStream, metric, tenants_with_tokens, until, words_of
from veilmul import InputError, UnavailableError
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.models.manifest import MODELS_SERVICE
from veilmul_common.protocol import wire
from veilmul_server.cli.commands import app
from veilmul_server.identity.certificates import Authority
from veilmul_server.identity.tenants import Tenants, editing, token_hash, token_id
from veilmul_server.server import Server
from veilmul_server.settings import ServerSettings, load_settings


def command(*arguments):
    done = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def plain_channel(server):
    return grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)])


def admits(server, token):
    try:
        veilmul.connect(server.address, insecure=True, token=token).close()
    except UnavailableError as error:
        assert "UNAUTHENTICATED" in str(error)
        return False
    return True


@pytest.fixture
def followed(tmp_path):
    """A server that follows a tenants file, the file, and a token in it."""
    file = tmp_path / "tenants.json"
    token = command("token", "add", "acme", "--tenants", file).strip()
    settings = ServerSettings(listen="127.0.0.1:0", insecure=True, tenants=file)
    with Server(settings, engine=shared_engine()) as server:
        yield server, file, token


@pytest.mark.parametrize("client_cert", [[], ["--client-cert"]])
def test_the_line_that_init_prints_connects_and_nothing_less_does(tmp_path, client_cert):
    folder = tmp_path / "my config"
    line = command("init", folder, *client_cert).splitlines()[-1]
    settings = load_settings(folder / "server.toml", {"listen": "127.0.0.1:0"})
    with Server(settings, engine=shared_engine()) as server:
        line = line.strip().replace(":7443", f":{server.address.split(':')[1]}")
        with eval(line) as client:
            np.testing.assert_allclose(client.upload([[2.0]])([3.0]), [6.0])
        for needed in ["token", "cert"][: 1 + len(client_cert)]:
            with pytest.raises(UnavailableError):
                eval(re.sub(f", {needed}='[^']*'", "", line))
    token = re.search("token='(.*)'", line)[1]
    for file in folder.iterdir():
        assert token not in file.read_text()
        if "PRIVATE KEY" in file.read_text():
            assert stat.S_IMODE(file.stat().st_mode) == 0o600
    with pytest.raises(InputError, match="already has"):
        command("init", folder)


def test_init_takes_a_host_in_any_case_and_refuses_a_name_too_long_for_a_certificate(tmp_path):
    with pytest.raises(InputError, match="64 bytes"):
        command("init", tmp_path, "--client-cert", "--tenant", "é" * 40)
    command("init", tmp_path, "--host", "LocalHost")
    assert load_settings(tmp_path / "server.toml", {}).listen == "127.0.0.1:7443"


def test_every_call_but_health_needs_a_token(followed):
    server, _, token = followed
    methods = [f"{wire.SERVICE}/{name}" for name in ("Describe", "Compute", "Release")]
    methods += [f"{MODELS_SERVICE}/{name}" for name in ("List", "Read", "Run")]
    methods += ["grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]
    wrong = ["", "Bearer", "Bearer vm_x", f"Basic {token}", f"Bearer {token_hash(token)}"]
    with plain_channel(server) as channel:
        for method in methods:
            for metadata in [[], *([("authorization", header)] for header in wrong)]:
                with pytest.raises(grpc.RpcError) as refused:
                    channel.unary_unary(f"/{method}")(b"", 30, metadata)
                assert refused.value.code() == StatusCode.UNAUTHENTICATED
        health = health_pb2_grpc.HealthStub(channel)
        assert health.Check(health_pb2.HealthCheckRequest()).status == 1
        assert next(health.Watch(health_pb2.HealthCheckRequest())).status == 1


def test_off_loopback_the_server_needs_authentication(tmp_path):
    command("init", tmp_path)
    tls = {"tls_cert": tmp_path / "server.pem", "tls_key": tmp_path / "server.key"}
    with pytest.raises(InputError, match="off loopback the server needs --tenants or --client-ca"):
        load_settings(None, {"listen": "0.0.0.0:7443", **tls})
    for wrong in ({"client_ca": tmp_path / "tenants.json"}, {"tls_key": tmp_path / "ca.pem"}):
        with pytest.raises(InputError, match="must be readable PEM files"):
            Server(ServerSettings(listen="127.0.0.1:0", **{**tls, **wrong}))


def test_tokens_are_added_and_revoked_without_a_restart(followed):
    server, file, old = followed
    new = command("token", "add", "acme", "--tenants", file, "--streams", 7).strip()
    assert admits(server, new)
    listed = command("token", "list", "--tenants", file).splitlines()
    assert [line.split()[1:] for line in listed] == [
        ["acme", "(urgent,", "64.0", "GiB,", "7", "streams)"]
    ] * 2
    with RawStream(server.address, old) as already_open:
        matrix = Filled().upload(already_open)
        command("token", "revoke", listed[0].split()[0], "--tenants", file)
        assert not admits(server, old)
        assert already_open.refusal(matrix.product()) == StatusCode.UNAUTHENTICATED
    assert admits(server, new)


def test_a_damaged_tenants_file_changes_nothing_and_a_deleted_one_admits_nobody(followed):
    server, file, token = followed
    whole = file.read_text()
    for damaged in (whole[: len(whole) // 2], ""):
        file.write_text(damaged)
        assert (admits(server, token), admits(server, None)) == (True, False)
        assert metric(server, "tenants_current") == 0
    file.unlink()
    until(lambda: not admits(server, token))
    assert not admits(server, None)
    file.write_text(whole)
    assert admits(server, token)
    assert metric(server, "tenants_current") == 1


def test_a_revocation_is_not_lost_because_the_file_could_not_be_opened(followed, monkeypatch):
    def no_descriptor(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    server, file, token = followed
    with monkeypatch.context() as patch:
        with editing(file) as tenants:
            tenants.revoke(token_id(token_hash(token)))
            patch.setattr(Path, "read_text", no_descriptor)
        until(lambda: metric(server, "tenants_current") == 0)
    assert not admits(server, token)
    assert metric(server, "tenants_current") == 1


@pytest.mark.parametrize("quota", ["0.5", "99999999TiB"])
def test_a_quota_that_the_server_could_not_use_is_not_written(followed, quota):
    _, file, _ = followed
    before = file.read_text()
    with pytest.raises(InputError, match="stored_bytes: "):
        command("token", "add", "acme", "--tenants", file, "--stored-bytes", quota)
    assert file.read_text() == before


@pytest.mark.parametrize(
    ("tenants", "complaint"),
    [
        ([{"name": "a", "token_hashes": [""]}], "token_hashes.0"),
        ([{"name": "a"}, {"name": "a"}], "tenant a is listed twice"),
        ([{"name": name, "token_hashes": ["0" * 64]} for name in "ab"], "token 0+ is listed twice"),
        ([{"name": "a", "stream": 1}], "tenants.0.stream"),
    ],
)
def test_a_tenants_file_with_a_slip_in_it_is_refused(tmp_path, tenants, complaint):
    (tmp_path / "file").write_text(json.dumps({"tenants": tenants}))
    with pytest.raises(InputError, match=complaint):
        Tenants.read(tmp_path / "file")


def test_edits_at_once_and_through_a_link_all_reach_the_file(tmp_path):
    file, link = tmp_path / "tenants.json", tmp_path / "link.json"
    link.symlink_to(file)

    def add(index):
        with editing(link if index % 2 else file) as tenants:
            return token_hash(tenants.add_token("acme"))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(add, range(12))) == Tenants.read(file).by_token().keys()


def test_a_tenant_cannot_use_free_or_detect_anothers_upload():
    tenants, tokens = tenants_with_tokens(a={}, b={})
    with (
        TappedServer(tenants=tenants) as server,
        RawStream(server.address, tokens["a"]) as owner,
        RawStream(server.address, tokens["b"]) as other,
        server.connect(token=tokens["b"]) as client,
    ):
        matrix, nobodys = Filled(3).upload(owner), Filled(4)
        assert other.ask(matrix.product()) == other.ask(nobodys.product()) == pb.Reply(missing=True)
        request = pb.ReleaseRequest(matrices=[matrix.id])
        client._session.link.call(f"{wire.SERVICE}/Release", request)
        assert words_of(owner.ask(matrix.product())) == {6}
        assert client.status().stored_bytes == 0
        matrix.upload(other)
        assert server.store.tier_bytes()["host"] == 2 * client.status().stored_bytes


def test_without_tokens_each_certificate_is_a_tenant(tmp_path):
    authority = Authority()
    (tmp_path / "ca.pem").write_bytes(authority.cert)
    settings = ServerSettings(listen="127.0.0.1:0", client_ca=tmp_path / "ca.pem")
    identity = authority.server(["127.0.0.1"])
    with Server(settings, engine=shared_engine(), identity=identity) as server:

        def connect(signer, name):
            return veilmul.connect(server.address, ca=authority.cert, cert=signer.client(name))

        with connect(authority, "a") as a, connect(authority, "b") as b:
            matrix = a.upload([[2.0]])
            assert a.status().stored_bytes > b.status().stored_bytes == 0
            matrix.close()
        with pytest.raises(UnavailableError, match="cannot connect"):
            connect(Authority(), "a")


def test_the_stream_limit_is_each_tenants_own_and_a_job_fits_itself_to_it(rng):
    tenants, tokens = tenants_with_tokens(a={"streams": 1}, b={})
    w, x = gaussian(rng, 4, 256), gaussian(rng, 8192, 256)
    with TappedServer(tenants=tenants) as server:
        with RawStream(server.address, tokens["a"]) as first:
            Filled().upload(first)
            with RawStream(server.address, tokens["a"]) as second:
                assert second.refusal() == StatusCode.RESOURCE_EXHAUSTED
            with RawStream(server.address, tokens["b"]) as other:
                Filled().upload(other)
        with server.connect(level=0, token=tokens["a"]) as client:
            assert relative_error(client.upload(w)(x), x @ w.T) < 1e-4


def test_silent_calls_without_a_token_cannot_take_all_the_threads():
    tenants, tokens = tenants_with_tokens(a={})
    never = threading.Event()
    with TappedServer(tenants=tenants, max_streams=80) as server, contextlib.ExitStack() as stack:
        stack.callback(never.set)
        check = stack.enter_context(plain_channel(server)).stream_unary(
            "/grpc.health.v1.Health/Check"
        )
        calls = [check.future(iter(never.wait, True)) for _ in range(80)]
        until(lambda: sum(call.done() for call in calls) == 16)
        assert admits(server, tokens["a"])


def test_connecting_to_a_full_server_waits_for_room():
    with TappedServer(max_streams=1) as server, ThreadPoolExecutor() as pool:
        with RawStream(server.address) as only:
            Filled().upload(only)
            with pytest.raises(UnavailableError, match=r"no progress for 0\.5 s"):
                server.connect(timeout=0.5)
            waiting = pool.submit(server.connect)
        waiting.result().close()
