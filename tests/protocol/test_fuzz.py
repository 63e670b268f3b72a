"""Mutated messages, programs and bundles are refused cleanly. Each fuzzer has its own process."""

import subprocess
import sys

import pytest

from support.rig import ROOT


def passes(fuzzer, *arguments):
    command = [sys.executable, "-m", f"support.{fuzzer}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT / "tests")
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_our_parsers_refuse_cleanly(long):
    passes("fuzz", "5000" if long else "300")


@pytest.mark.timeout(1800)
def test_each_op_refuses_malformed_arguments_cleanly(long):
    passes("fuzz_operations", "1000" if long else "5")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_each_op_on_remote_weights_refuses_malformed_arguments_cleanly(long):
    passes("fuzz_operations", "500" if long else "40", "--remote")
