"""Installing Veilmul the ways that users do, outside the checkout."""

import subprocess
import sys

import pytest

from support.rig import ROOT

pytestmark = pytest.mark.slow


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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


def test_the_wheel_runs_client_and_server(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", "-c", ROOT / "constraints.txt", f"{wheel}[server]", cwd=tmp_path)
    script = "import veilmul; print(veilmul.local().upload([[1.0, 2.0]])([3.0, 4.0]).round(4))"
    assert run("env/bin/python", "-c", script, cwd=tmp_path) == "[11.]\n"
    assert "--listen" in run("env/bin/veilmul-server", "--help", cwd=tmp_path)
