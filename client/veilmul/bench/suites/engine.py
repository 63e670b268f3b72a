"""This machine's engine against the bare int8 products that it is made of."""

import json
import subprocess
import sys
from collections.abc import Iterator

from veilmul.bench.harness import Bench, ResultTable, held_to

_CASES = [(4096, 128), (4096, 4096), (8192, 64), (16384, 32)]


def run(bench: Bench) -> Iterator[ResultTable]:
    cases = json.dumps([(64, 32)] if bench.quick else _CASES)
    with held_to(bench.server_cores):
        printed = subprocess.check_output(
            [sys.executable, "-Pm", "veilmul_server.bench.engine", cases]
        )
    note = (
        "bare is the limb count times one torch._int_mm of that shape; efficiency is bare/product."
    )
    yield ResultTable("Engine", note, json.loads(printed))
