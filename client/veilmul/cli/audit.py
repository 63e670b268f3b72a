"""`veilmul audit`."""

import contextlib
import json
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from veilmul.cli.connection import Connection, with_connection
from veilmul.embedded import EmbeddedServer
from veilmul_common.errors import InputError
from veilmul_common.extras import require_extra


@with_connection
def audit(
    connection: Connection,
    output: Annotated[Path, Option(help="The HTML report to write.")] = Path("veilmul-audit.html"),
    trials: Annotated[int, Option(min=1, help="Tampered replies, and as many honest.")] = 10_000,
    as_json: Annotated[bool, Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Attack a recording of what a real server receives, and falsify its replies.

    The exit code is 1 if a claim fails. Only made-up data and a stock photograph are sent.
    """
    require_extra("audit")
    if output.suffix.lower() not in (".html", ".htm") or not output.parent.is_dir():
        raise InputError("--output takes an .html file in a folder that exists")
    if connection.endpoint:  # directly, so that a failure names the server and not the proxy
        connection.open().close()
    from veilmul.audit import report
    from veilmul.audit.findings import run_audit

    with contextlib.ExitStack() as servers:
        server = connection.endpoint or servers.enter_context(EmbeddedServer()).endpoint
        findings = run_audit(server, servers.enter_context(EmbeddedServer()).endpoint, trials)
    output.write_text(report.page(findings), encoding="utf-8")
    if as_json:
        print(json.dumps(findings.as_json(), indent=2))
    else:
        for claim in findings.claims:
            print("holds " if claim.holds else "FAILS ", claim.text)
        print(f"The report is in {output}.")
    if not findings.passed:
        raise Exit(1)
