"""The entry point of `veilmul-server`, which must also work where its extra is missing."""

import os

from veilmul_common.cli.commands import run_app
from veilmul_common.extras import require_extra


def main() -> None:
    run_app(_run)


def _run() -> None:
    require_extra("server", "veilmul-server")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own log lines are not JSON
    from veilmul_server.cli.commands import app

    app()
