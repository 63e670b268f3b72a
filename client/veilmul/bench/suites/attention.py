"""User attention's throughput against plain attention's."""

import json
import subprocess
import sys
from collections.abc import Iterator

from veilmul.bench.harness import Bench, ResultTable
from veilmul_common.extras import require_extra


def run(bench: Bench) -> Iterator[ResultTable]:
    require_extra("attention", "the attention suite")
    command = [sys.executable, "-Pm", "veilmul_server.bench.attention"]
    if bench.quick:
        command.append("--quick")
    note = "A forward pass in float32 on the client's cores, unmasked. The ratio is plain/user."
    yield ResultTable("Attention", note, json.loads(subprocess.check_output(command)))
