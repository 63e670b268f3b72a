import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_our_parsers_refuse_cleanly(long):
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), "5000" if long else "300"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
