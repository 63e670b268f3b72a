"""`veilmul exposures` and `veilmul forecast`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from veilmul.cli.book import Confidence, Invert, inverted
from veilmul.cli.job import FinanceJob, finance_command
from veilmul.cli.report import CommandReport
from veilmul_common.errors import InputError
from veilmul_common.text import counted

if TYPE_CHECKING:
    import pandas as pd

Data = Annotated[Path, Argument(metavar="PRICES", help="A date column and one column a series.")]
Returns = Annotated[
    bool, Option("--returns", help="The files hold returns, to be used as they are.")
]
Window = Annotated[int | None, Option(help="Use only the latest days.", show_default="all")]
Series = Annotated[
    list[str] | None, Option(metavar="NAME", help="Repeat it for each one.", show_default="all")
]


@finance_command
def exposures(
    job: FinanceJob,
    prices: Data,
    factors: Annotated[Path, Option(help="A date column and one column a factor.")],
    factor: Series = None,
    series: Series = None,
    returns: Returns = False,
    window: Window = None,
    invert: Invert = False,
) -> CommandReport:
    """Regress many series on a few factors."""
    import pandas as pd

    from veilmul.finance import factor_exposures
    from veilmul.finance.series import chosen_series

    data = _read(job, prices, series, returns=returns, invert=invert)
    drivers = _read(job, factors, factor, returns=returns, invert=invert)
    drivers = chosen_series(drivers, "factors", factor, are_prices=not returns)
    found = factor_exposures(
        data, drivers, client=job.offload, returns=returns, window=window, series=series
    )
    betas, errors = found.betas.add_prefix("beta "), found.errors.add_prefix("error ")
    return CommandReport(
        summary=[("Series", f"{len(betas):,}"), ("Factors", f"{betas.shape[1]:,}")],
        shown=pd.concat([found.fit[["days", "r_squared", "alpha"]], betas], axis=1).reset_index(),
        table=pd.concat([found.fit, betas, errors], axis=1).reset_index(),
        table_key="exposures",
        facts={"factors": list(found.betas.columns)},
        figure=lambda plots: plots.betas(found),
        notes=found.notes,
    )


@finance_command
def forecast(
    job: FinanceJob,
    prices: Data,
    lags: int = 1,
    steps: Annotated[int, Option(help="Days ahead.")] = 10,
    confidence: Confidence = 0.95,
    series: Series = None,
    returns: Returns = False,
    window: Window = None,
    invert: Invert = False,
) -> CommandReport:
    """Forecast many series' log returns with a vector autoregression."""
    import pandas as pd

    from veilmul import finance

    found = finance.forecast(
        _read(job, prices, series, returns=returns, invert=invert), client=job.offload, lags=lags,
        steps=steps, confidence=confidence, returns=returns, window=window, series=series,
    )  # fmt: skip
    parts = {name: getattr(found, name).unstack() for name in ("mean", "lower", "upper")}
    table = pd.DataFrame(parts).reset_index(names=["series", "step"])
    first, last = (str(day.date()) for day in found.observed.index[[0, -1]])
    what = "values" if returns else "log returns"
    return CommandReport(
        summary=[
            ("Model", f"{found.mean.shape[1]:,} series, {counted(lags, 'lag')}"),
            ("Fitted to", f"{len(found.observed):,} {what}, {first} to {last}"),
            ("Shown", f"the first and last steps, with {100 * confidence:g}% intervals"),
        ],
        shown=table[table["step"].isin((1, steps))],
        table=table,
        table_key="forecasts",
        facts={
            "lags": lags,
            "steps": steps,
            "confidence": confidence,
            "first": first,
            "last": last,
        },
        figure=lambda plots: plots.fans(found, percent=not returns),
        notes=found.notes,
    )


def _read(
    job: FinanceJob, path: Path, needed: list[str] | None, *, returns: bool, invert: bool
) -> "pd.DataFrame":
    from veilmul.finance import read_series

    if returns and invert:
        raise InputError("--invert is for prices, not for --returns")
    table = read_series(path, needed, job.spelling)
    return inverted(table) if invert else table
