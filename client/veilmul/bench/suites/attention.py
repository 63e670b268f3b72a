"""User attention's throughput against plain attention's."""

import json
import subprocess
import sys
from collections.abc import Iterator

from veilmul.bench.harness import Bench, Table
from veilmul_common.table_options import require_extra


def run(bench: Bench) -> Iterator[Table]:
    require_extra("attention", "PIL")
    command = [sys.executable, "-Pm", "veilmul_server.bench.attention", *["--quick"] * bench.quick]
    note = "A forward pass in float32 on the client's cores, unmasked. The ratio is plain/user."
    yield Table("Attention", note, json.loads(subprocess.check_output(command)))
