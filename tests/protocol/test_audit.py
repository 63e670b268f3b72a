"""`veilmul audit` passes on the real thing, and fails on a broken one."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from grpc import StatusCode
from typer.testing import CliRunner

import veilmul
from support.harness import TappedServer
from support.rig import Filled, RawStream, tenants_with_tokens
from veilmul import Endpoint, UnavailableError
from veilmul.audit import observers, tampering
from veilmul.audit.attempts import FAILS_BELOW, SUCCEEDS_FROM, attack
from veilmul.audit.findings import Findings
from veilmul.audit.modes import Claim, Mode, Stage
from veilmul.audit.pictures import Picture
from veilmul.audit.published import published_attempts
from veilmul.audit.tap import Tap
from veilmul.cli import app


@pytest.fixture
def stage(server):
    with TappedServer() as dealer:
        endpoints = [Endpoint(host.address, insecure=True) for host in (server, dealer)]
        with Tap(endpoints[0]) as first, Tap(endpoints[1]) as second:
            yield Stage(first, second)


def audit(server, folder):
    reach = "--server", server.address, "--insecure"
    return CliRunner().invoke(app, ["audit", *reach, "--output", str(folder / "report.html")])


@pytest.mark.slow
def test_it_notices_a_pad_source_that_repeats_itself(stage, rng, monkeypatch):
    observe = observers.of_inputs(stage, Mode(2, "precomputed"))
    assert max(attack(observe, rng).values()) < FAILS_BELOW
    monkeypatch.setattr("veilmul.secret.entropy.fresh_key", lambda: bytes(32))
    assert attack(observe, rng)["repeated calls"] >= SUCCEEDS_FROM


@pytest.mark.slow
def test_published_outputs_open_the_control_and_not_the_product(stage, rng):
    *product, control = published_attempts(stage, rng)
    assert [(outcome.must_resist, outcome.score < 0.1) for outcome in product] == [(True, True)] * 3
    assert (control.must_resist, control.score > 0.999) == (False, True)


def test_it_notices_a_check_that_checks_nothing(stage, rng, monkeypatch):
    monkeypatch.setattr("veilmul.secret.product.require_equal", lambda *_: None)
    tally = tampering.TamperCounts("")
    tampering._lying_server(stage, Mode(2, "precomputed"), "standard", rng, 24, tally)
    assert tally.wrong_accepted > 12


def test_the_tap_lends_its_token_to_nobody_else_and_passes_refusals_on():
    tenants, tokens = tenants_with_tokens(a={"stored_bytes": 1})
    with (
        TappedServer(tenants=tenants) as server,
        Tap(Endpoint(server.address, token=tokens["a"], insecure=True)) as tap,
    ):
        with pytest.raises(UnavailableError, match="UNAUTHENTICATED"):
            veilmul.connect(tap.endpoint.address, insecure=True)
        with RawStream(tap.endpoint.address, "guessed") as stranger:
            assert stranger.refusal(Filled().part) == StatusCode.UNAUTHENTICATED
        with Stage(tap, tap).connect(Mode(0)) as client:
            with pytest.raises(UnavailableError, match="quota"):
                client.upload([[1.0]])
            assert client.stats.retries == 0


def test_a_recording_outlives_a_server_that_loses_the_matrix(stage, server, rng):
    observe, rows = observers.of_inputs(stage, Mode(0)), rng.standard_normal((32, 8))
    (wanted,) = observe([rows])

    def forget(reply):
        server.store.expire(0)
        return reply

    stage.server.falsify = forget
    np.testing.assert_array_equal(observe([rows])[0].words, wanted.words)


def test_a_server_that_refuses_is_named_and_not_the_tap(tmp_path):
    with TappedServer(tenants=tenants_with_tokens(a={})[0]) as server:
        done = audit(server, tmp_path)
    assert str(done.exception).startswith(f"{server.address}: the token is missing")


def test_a_failed_claim_gives_exit_code_1(server, tmp_path, monkeypatch):
    pictures = [Picture("Original", np.eye(8))] * 2
    findings = Findings("1", "now", [Claim("<b>private</b>", False)], pictures, [], [], [])
    monkeypatch.setattr("veilmul.audit.findings.run_audit", lambda *_: findings)
    assert audit(server, tmp_path).exit_code == 1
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
