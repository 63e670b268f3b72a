"""What the finance commands share: their common options, and delivering a result."""

import contextlib
import functools
import importlib.util
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from veilmul.cli.connection import Connection, with_connection
from veilmul_common.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from veilmul.finance import Offload, Spelling

_EXTRA = ("pandas", "scipy", "matplotlib", "openpyxl", "pyarrow")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Report:
    """A command's result, ready for each way of delivering it."""

    summary: list[tuple[str, str]]
    """Labelled lines above the table."""
    shown: "pd.DataFrame"
    table: "pd.DataFrame"
    """For --output, and under `table_key` in the JSON."""
    table_key: str
    facts: dict[str, Any]
    """The rest of the JSON."""
    figure: "Callable[[ModuleType], Figure]"
    """Is given `finance.plots`, which is slow to import."""
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class JobOptions:
    local: Annotated[bool, Option("--local", help="Compute here in NumPy, with no server.")] = False
    public: Annotated[
        bool,
        Option(
            "--public-prices",
            "--public-model",
            help="Let the server see the matrix, which saves 32 KiB a row. Positions and "
            "scenarios stay hidden.",
        ),
    ] = False
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False
    output: Annotated[
        Path | None, Option(help="Also write the whole table: .csv, .xlsx or .parquet.")
    ] = None
    plot: Annotated[Path | None, Option(help="Also draw the result: .png, .svg or .pdf.")] = None
    dates: Annotated[
        Literal["dmy", "mdy", "ymd"] | None, Option(help="The order, if a file leaves it unclear.")
    ] = None
    decimal: Annotated[
        Literal["point", "comma"] | None, Option(help="The mark, if a file leaves it unclear.")
    ] = None
    sheet: Annotated[
        list[str] | None, Option(help="The sheet to read. Repeat it for several workbooks.")
    ] = None
    encoding: Annotated[str, Option(help="Of CSV files.", show_default="utf-8")] = "utf-8-sig"


@dataclass(frozen=True)
class Job:
    """What a command works with."""

    offload: "Offload"
    spelling: "Spelling"


def finance_command(command: Callable[..., Report]) -> Callable[..., None]:
    """Show Typer the shared options in place of `job`, and deliver the command's report."""
    shared = inspect.signature(JobOptions).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "job"]

    @functools.wraps(command)
    def run(connection: Connection, **given: Any) -> None:
        if not all(map(importlib.util.find_spec, _EXTRA)):
            raise InputError("this command needs Veilmul's [finance] extra installed")
        options = JobOptions(**{name: given.pop(name) for name in shared})
        _check_outputs(options, [*given.values(), connection.ca, connection.cert])
        with _job(options, connection) as job:
            report = command(job, **given)
        _deliver(report, options, job.offload)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared.values())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return with_connection(run)


def _check_outputs(options: JobOptions, arguments: list[Any]) -> None:
    from veilmul_common.tables import TABLE_SUFFIXES, check_output

    inputs = [argument for argument in arguments if isinstance(argument, Path)]
    for path, suffixes in ((options.output, TABLE_SUFFIXES), (options.plot, _PLOT_SUFFIXES)):
        if path:
            check_output(path, suffixes, inputs)


@contextlib.contextmanager
def _job(options: JobOptions, connection: Connection) -> Iterator[Job]:
    from veilmul.cli.progress import Terminal
    from veilmul.finance import Offload, Spelling

    with contextlib.ExitStack() as stack:
        # No server is started or dialled until the input has passed its checks.
        connect = None if options.local else lambda: stack.enter_context(connection.open(level=3))
        watcher = stack.enter_context(Terminal(public=options.public))
        yield Job(
            Offload(connect, public=options.public, watcher=watcher),
            Spelling(options.dates, options.decimal, options.sheet or (), options.encoding),
        )


def _deliver(report: Report, options: JobOptions, offload: "Offload") -> None:
    from veilmul.cli import display
    from veilmul_common.tables import write_table

    # Printed first: if a file cannot be written, the result is still not lost.
    if options.as_json:
        rows = {report.table_key: display.records(report.table)}
        whole = {**report.facts, **rows, "notes": report.notes, "offload": display.traffic(offload)}
        print(json.dumps(whole, indent=2, allow_nan=False))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(display.text(report, offload).encode(encoding, "backslashreplace").decode(encoding))
    if options.output:
        write_table(report.table, options.output)
    if options.plot:
        from veilmul.finance import plots

        plots.save(report.figure(plots), options.plot)
