"""The `veilmul-server` command."""

import importlib.util
import os
import sys


def main() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "pydantic_settings", "grpc_health"))):
        sys.exit("error: veilmul-server needs Veilmul's [server] extra installed")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own log lines are not JSON
    from veilmul_common.commands import run_app
    from veilmul_server.commands import app

    run_app(app)
