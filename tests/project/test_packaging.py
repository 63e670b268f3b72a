"""Installing Veilmul the ways that users do, outside the checkout."""

import contextlib
import importlib.metadata
import re
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import rig
from support.harness import TappedServer
from support.rig import ROOT
from veilmul.cli import app
from veilmul_common.protocol import wire

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PINS = dict(re.findall(r"^([\w.-]+)==(.+)$", (ROOT / "constraints.txt").read_text(), re.M))


def run(*command, cwd, env=None):
    return rig.run(*command, cwd=cwd, env=env or rig.pinned()).stdout


def test_everything_that_the_tests_install_is_pinned():
    pinned, seen = {*map(canonicalize_name, PINS)}, set()
    waiting = [Requirement("veilmul[dev]")]
    while waiting:
        wanted = waiting.pop()
        name = canonicalize_name(wanted.name)
        # A CUDA build of torch brings NVIDIA's libraries, which it pins by itself.
        if name.startswith(("nvidia-", "cuda-")):
            continue
        assert name == "veilmul" or name in pinned
        for extra in {"", *wanted.extras} - {extra for known, extra in seen if known == name}:
            seen.add((name, extra))
            needs = map(Requirement, importlib.metadata.requires(name) or [])
            waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    assert len(seen) > 100


@pytest.mark.slow
def test_the_base_install_from_a_git_url_is_a_thin_client(tmp_path, server):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", f"git+{ROOT.as_uri()}", cwd=tmp_path)
    installed = run("env/bin/pip", "list", "--format=freeze", cwd=tmp_path).lower()
    assert not any(name in installed for name in ("torch", "nvidia", "cuda", "triton"))
    script = f"""
import veilmul
with veilmul.connect({server.address!r}, insecure=True) as client:
    print(client.upload([[1.0, 2.0]])([3.0, 4.0]).round(4))
try:
    veilmul.local()
except veilmul.UnavailableError as error:
    print(error)
"""
    printed = run("env/bin/python", "-c", script, cwd=tmp_path)
    assert printed == "[11.]\na local server needs Veilmul's [server] extra installed\n"
    assert "status" in run("env/bin/veilmul", "--help", cwd=tmp_path)


@pytest.mark.slow
def test_the_wheel_runs_client_and_server(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", f"{wheel}[server]", cwd=tmp_path)
    script = "import veilmul; print(veilmul.local().upload([[1.0, 2.0]])([3.0, 4.0]).round(4))"
    assert run("env/bin/python", "-c", script, cwd=tmp_path) == "[11.]\n"
    assert "--listen" in run("env/bin/veilmul-server", "--help", cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the oldest releases are for 3.11")
def test_the_thin_client_at_its_declared_minimum_versions(tmp_path, server):
    oldest = dict(dependency.split(">=") for dependency in PROJECT["dependencies"])
    pins = {name: version for name, version in PINS.items() if name != "llvmlite"}  # Numba's choice
    constraints = tmp_path / "constraints.txt"
    constraints.write_text("".join(f"{name}=={v}\n" for name, v in (pins | oldest).items()))
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", ROOT, cwd=tmp_path, env=rig.pinned(constraints))
    for command in app.registered_commands:
        assert "Usage" in run("env/bin/veilmul", command.callback.__name__, "--help", cwd=tmp_path)
    status = run(
        "env/bin/veilmul", "status", "--server", server.address, "--insecure", cwd=tmp_path
    )
    assert "CPU" in status
    script = ROOT / "tests" / "support" / "thin_client.py"
    with TappedServer() as dealer, compressing_server(400 << 20) as compressing:
        addresses = server.address, dealer.address, compressing
        assert run("env/bin/python", "-P", script, *addresses, cwd=tmp_path) == "compiled\n"
        assert run("env/bin/python", "-P", script, *addresses, cwd=tmp_path) == "cached\n"
    assert list(tmp_path.rglob("*.kernel"))  # and not only in the cache to fall back on


@contextlib.contextmanager
def compressing_server(reply_bytes):
    """Answers the first call of a client with so many zeros, in about a thousandth of the bytes."""
    handlers = {"Describe": grpc.unary_unary_rpc_method_handler(lambda *_: bytes(reply_bytes))}
    server = grpc.server(ThreadPoolExecutor(1), compression=grpc.Compression.Gzip)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE, handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()
