"""What the finance commands share: their common options, and delivering a result."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from veilmul.cli.connection import Connection, DealerConnection, with_dealer_connection
from veilmul.cli.report import CommandReport
from veilmul_common.cli.option_groups import Command, option_group, parameters_but, show_parameters
from veilmul_common.cli.table_options import TableOptions
from veilmul_common.extras import require_extra

if TYPE_CHECKING:
    from veilmul.finance import Offload, Spelling

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class JobOptions:
    """The options that all finance commands have."""

    local: Annotated[bool, Option("--local", help="Compute here in NumPy, with no server.")] = False
    public: Annotated[
        bool,
        Option(
            "--public-prices",
            "--public-model",
            help="Let the server see the matrix, which saves 32 KiB or more per row. "
            "Positions and scenarios stay hidden.",
        ),
    ] = False
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False
    output: Annotated[
        Path | None, Option(help="Also write the whole table: .csv, .xlsx or .parquet.")
    ] = None
    plot: Annotated[Path | None, Option(help="Also draw the result: .png, .svg or .pdf.")] = None


@dataclass(frozen=True)
class FinanceJob:
    """What a finance command works with."""

    offload: "Offload"
    spelling: "Spelling"


def finance_command(command: Callable[..., CommandReport]) -> Command:
    """Show Typer the shared options in place of `job`, and deliver the command's report."""

    @functools.wraps(command)
    def run(
        options: JobOptions, reading: TableOptions, connection: DealerConnection, **given: Any
    ) -> None:
        require_extra("finance")
        _check_outputs(options, [*given.values(), *connection.files])
        with _job(options, reading, connection) as job:
            report = command(job, **given)
        _deliver(report, options, job.offload)

    shown = show_parameters(run, parameters_but(command, "job"))
    shown = option_group("options", JobOptions)(shown)
    return with_dealer_connection(option_group("reading", TableOptions)(shown))


def _check_outputs(options: JobOptions, arguments: list[Any]) -> None:
    from veilmul_common.tables import TABLE_SUFFIXES, check_output

    inputs = [argument for argument in arguments if isinstance(argument, Path)]
    for path, suffixes in ((options.output, TABLE_SUFFIXES), (options.plot, _PLOT_SUFFIXES)):
        if path:
            check_output(path, suffixes, inputs)


@contextlib.contextmanager
def _job(
    options: JobOptions, reading: TableOptions, connection: Connection
) -> Iterator[FinanceJob]:
    from veilmul.cli.progress import Terminal
    from veilmul.finance import Offload

    with contextlib.ExitStack() as stack:
        # No server is started or dialled until the input has passed its checks.
        connect = None if options.local else lambda: stack.enter_context(connection.open(level=3))
        watcher = stack.enter_context(Terminal(public=options.public))
        yield FinanceJob(Offload(connect, public=options.public, watcher=watcher), reading.spelling)


def _deliver(report: CommandReport, options: JobOptions, offload: "Offload") -> None:
    from veilmul.cli import display, printing
    from veilmul_common.tables import write_figure, write_table

    # Printed first: if a file cannot be written, the result is still not lost.
    printing.show((display.as_json if options.as_json else display.text)(report, offload))
    if options.output:
        write_table(report.table, options.output)
    if options.plot:
        from veilmul.finance import plots

        write_figure(report.figure(plots), options.plot, dpi=90)
