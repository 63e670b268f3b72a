import subprocess
import sys
from pathlib import Path

import pytest


def passes(script, *arguments):
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_our_parsers_refuse_cleanly(long):
    passes("fuzz.py", "5000" if long else "300")


@pytest.mark.timeout(1800)
def test_each_op_refuses_malformed_arguments_cleanly(long):
    passes("fuzz_operations.py", "1000" if long else "5")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_each_op_on_remote_weights_refuses_malformed_arguments_cleanly(long):
    passes("fuzz_operations.py", "500" if long else "40", "--remote")
