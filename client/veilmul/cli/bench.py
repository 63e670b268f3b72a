"""`veilmul bench`."""

import contextlib
import dataclasses
import json
import os
import pkgutil
import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from veilmul.bench import suites
from veilmul.cli.connection import Connection, with_connection
from veilmul_common.errors import InputError
from veilmul_common.extras import require_extra

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


@with_connection
def bench(
    connection: Connection,
    names: Annotated[
        list[str] | None, Argument(metavar="[SUITE]...", help=f"Of: {', '.join(SUITES)}.")
    ] = None,
    shape: Annotated[str | None, Option(help="Time one matrix: OUTPUTSxINPUTS.")] = None,
    rows: Annotated[int, Option(min=1, help="With --shape.")] = 4096,
    level: Annotated[int, Option(min=0, max=3, help="With --shape.")] = 2,
    pads: Annotated[str, Option(help="With --shape.")] = "auto",
    precision: Annotated[str, Option(help="With --shape.")] = "standard",
    delay: Annotated[float, Option(min=0, help="Round-trip delay to add, in ms.")] = 0,
    bandwidth: Annotated[float, Option(min=0, help="Limit each way, in Mbit/s.")] = 0,
    cores: Annotated[int, Option(min=1, help="How many the client may use.")] = 2,
    quick: Annotated[bool, Option("--quick", help="Tiny sizes, to see that it runs.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    plot: Annotated[Path | None, Option(help="Also draw the results to this file.")] = None,
) -> None:
    """Time the SDK against a real server, beside computing locally. The default suite is widths."""
    if sys.platform != "linux":
        raise InputError("veilmul bench needs Linux")
    require_extra("bench")
    from veilmul.bench import report
    from veilmul.bench.harness import Bench, held_to
    from veilmul.bench.worker import run_suite
    from veilmul.embedded import EmbeddedServer

    if unknown := set(names or ()) - set(SUITES):
        raise InputError(f"there is no suite {min(unknown)!r}; choose from {', '.join(SUITES)}")
    if connection.server and (delay or bandwidth):
        raise InputError("--delay and --bandwidth are for the embedded server, not for --server")
    if plot and (plot.suffix not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise InputError("--plot takes a .png, .svg or .pdf file in a folder that exists")
    case = _case(shape, rows=rows, level=level, pads=pads, precision=precision)
    available = sorted(os.sched_getaffinity(0))
    client_cores, server_cores = available[:cores], available[cores:] or available
    tables = []
    with contextlib.ExitStack() as stack:
        with held_to(server_cores):
            endpoint = connection.endpoint or stack.enter_context(EmbeddedServer()).endpoint
        setting = Bench(endpoint, server_cores, quick, delay / 1e3, bandwidth * 1e6, case)
        with setting.connect() as client:
            server = client.status()
        machine = report.describe_machine(client_cores)
        machine["server"] = f"{server.device} {server.engine}"
        summary = sys.stderr if as_json else sys.stdout
        print("; ".join(f"{key}: {value}" for key, value in machine.items()), "\n", file=summary)
        for name in names or ["widths"]:
            for table in run_suite(name, setting, client_cores):
                tables.append(table)
                print(report.markdown(table), file=summary, flush=True)
    if as_json:
        print(
            json.dumps({"machine": machine, "tables": [*map(dataclasses.asdict, tables)]}, indent=2)
        )
    if plot:
        report.plot(tables, plot)


def _case(shape: str | None, **options: Any) -> dict[str, Any]:
    if shape is None:
        return {}
    match = re.fullmatch(r"(\d+)(?:[x×](\d+))?", shape.lower())
    if not match:
        raise InputError(f"--shape must look like 4096x1024, got {shape!r}")
    return {"outputs": int(match[1]), "inputs": int(match[2] or match[1]), **options}
