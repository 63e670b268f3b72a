"""`veilmul bench` runs and reports what it says. No test here judges a speed."""

import importlib.util
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from veilmul.bench import harness
from veilmul.bench.relay import relayed
from veilmul.cli.bench import SUITES

VEILMUL = Path(sys.executable).with_name("veilmul")


def bench(*arguments):
    return subprocess.run([VEILMUL, "bench", *map(str, arguments)], text=True, capture_output=True)


def test_one_shape_as_json_and_a_plot(tmp_path):
    done = bench("--quick", "--shape=30x50", "--rows=7", "--json", "--plot", tmp_path / "plot.png")
    (row,) = json.loads(done.stdout)["tables"][0]["rows"]
    assert (row["shape"], row["rows"], row["round_trips"]) == ("30×50", 7, 1)
    assert 0 < row["wire_bytes"] - 7 * (30 + 50) * 5 < 64
    assert row["speedup"] == row["local_s"] / row["all_in_s"]
    assert row["grpc_ratio"] > 0
    assert 0 < row["error"] < 1e-4
    assert "| 30×50 | 7 " in done.stderr
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("arguments", [["nonesuch"], ["--shape=big"], ["--plot=plot.doc"]])
def test_bad_arguments_get_one_line(arguments):
    done = bench(*arguments)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def test_memory_is_left_unmeasured_where_the_kernel_keeps_no_peak(monkeypatch, tmp_path):
    watch = harness.MemoryWatch()
    assert watch.growth(beyond=len(b"x" * (64 << 20)) // 2) > 16 << 20
    monkeypatch.setattr(harness, "_PEAK_RESET", tmp_path / "no" / "such file")
    assert harness.MemoryWatch().growth() is None


def test_the_relay_delays_and_limits(server, monkeypatch):
    with relayed(server.address, delay=0.05, bandwidth=8e6) as address:
        monkeypatch.setattr(server, "address", address)
        with server.connect(level=0) as client:
            matrix = client.upload([[1.0] * 100], precision="standard")
            for rows, least in ((1, 0.05), (400, 0.05 + 400 * 500 / 1e6)):
                start = time.monotonic()
                assert matrix([[1.0] * 100] * rows).round().tolist() == [[100]] * rows
                assert time.monotonic() - start > least


@pytest.mark.slow
@pytest.mark.parametrize("suite", SUITES)
def test_every_suite_runs(suite):
    if suite == "peers" and not importlib.util.find_spec("tenseal"):
        pytest.skip("the [peers] extra is not installed")
    done = bench(suite, "--quick", "--json")
    assert done.returncode == 0, done.stderr
    assert all(table["rows"] for table in json.loads(done.stdout)["tables"])
