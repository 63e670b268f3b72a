"""`veilmul audit` passes on the real thing, and fails on a broken one."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from harness import TappedServer
from veilmul import Endpoint
from veilmul.audit import observers, tampering
from veilmul.audit.attempts import FAILS_BELOW, SUCCEEDS_FROM, attack
from veilmul.audit.findings import Findings
from veilmul.audit.modes import Claim, Mode, Stage
from veilmul.audit.pictures import Picture
from veilmul.audit.tap import Tap
from veilmul.cli import app


@pytest.fixture
def stage(server):
    with TappedServer() as dealer:
        endpoints = [Endpoint(host.address, insecure=True) for host in (server, dealer)]
        with Tap(endpoints[0]) as first, Tap(endpoints[1]) as second:
            yield Stage(first, second)


@pytest.mark.slow
def test_it_notices_a_pad_source_that_repeats_itself(stage, rng, monkeypatch):
    observe = observers.of_inputs(stage, Mode(2, "precomputed"))
    assert max(attack(observe, rng).values()) < FAILS_BELOW
    monkeypatch.setattr("veilmul.secret.entropy.fresh_key", lambda: bytes(32))
    assert attack(observe, rng)["repeated calls"] >= SUCCEEDS_FROM


def test_it_notices_a_check_that_checks_nothing(stage, rng, monkeypatch):
    monkeypatch.setattr("veilmul.secret.freivalds.require_equal", lambda *_: None)
    tally = tampering.Tally("")
    tampering._lying_server(stage, Mode(2, "precomputed"), "standard", rng, 24, tally)
    assert tally.wrong_accepted > 12


def test_a_failed_claim_gives_exit_code_1(server, tmp_path, monkeypatch):
    pictures = [Picture("Original", np.eye(8))] * 2
    findings = Findings("1", "now", [Claim("<b>private</b>", False)], pictures, [], [])
    monkeypatch.setattr("veilmul.audit.findings.run_audit", lambda *_: findings)
    arguments = [
        "--server",
        server.address,
        "--insecure",
        "--output",
        str(tmp_path / "report.html"),
    ]
    assert CliRunner().invoke(app, ["audit", *arguments]).exit_code == 1
    assert "FAILS</span>: &lt;b&gt;private" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_whole_audit(tmp_path):
    command = [Path(sys.executable).with_name("veilmul"), "audit", "--json"]
    done = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    findings = json.loads(done.stdout)
    assert sum(tally["rejected"] for tally in findings["tampering"]) > 9_500
    assert sum(tally["honest"] for tally in findings["tampering"]) >= 10_000
    page = (tmp_path / "veilmul-audit.html").read_text()
    assert "data:image/png" in page
    assert "://" not in page
