"""`veilmul var`, `veilmul backtest` and `veilmul basket`."""

from typing import Annotated

from typer import Option

from veilmul.cli import book
from veilmul.cli.job import FinanceJob, finance_command
from veilmul.cli.report import CommandReport
from veilmul_common.text import counted

_SIGNIFICANCE = 0.05


@finance_command
def var(
    job: FinanceJob,
    prices: book.Prices = None,
    *,
    positions: book.Positions,
    confidence: book.Confidence = 0.99,
    horizon: Annotated[int, Option(help="In days.")] = 1,
    window: book.Window = None,
    paths: book.Paths = book.PATHS,
    seed: book.Seed = None,
    covariance: book.Covariance = None,
    student_t: book.StudentT = None,
    invert: book.Invert = False,
) -> CommandReport:
    """Monte Carlo value at risk and expected shortfall."""
    from veilmul.cli.display import amount
    from veilmul.finance import value_at_risk

    given = book.read_book(job, prices, positions, covariance, invert=invert)
    seed = book.any_seed(seed)
    risk = value_at_risk(
        **given._asdict(), client=job.offload, confidence=confidence, horizon=horizon,
        window=window, paths=paths, seed=seed, student_t=student_t,
    )  # fmt: skip
    sample = None
    source = "as given"
    if risk.dates is not None:
        first, last = (str(day.date()) for day in risk.dates[[0, -1]])
        sample = {"returns": len(risk.dates) - 1, "first": first, "last": last}
        source = f"{sample['returns']:,} returns, {first} to {last}"
        if risk.shrinkage > 0:
            source += f", correlations shrunk by {risk.shrinkage:.1%}"
    shocks = f"Student-t ({student_t:g})" if student_t else "normal"
    level = f"{100 * confidence:g}%, {counted(horizon, 'day')}"
    table = risk.contributions.reset_index()
    figures = {name: getattr(risk, name) for name in ("var", "es", "var_error", "es_error")}
    settings = {"confidence": confidence, "horizon": horizon, "paths": paths, "seed": seed}
    return CommandReport(
        summary=[
            (
                f"Value at risk ({level})",
                f"{amount(risk.var)} ± {amount(risk.var_error, risk.var)}",
            ),
            ("Expected shortfall", f"{amount(risk.es)} ± {amount(risk.es_error, risk.es)}"),
            ("Covariance", source),
            ("Scenarios", f"{paths:,} paths, {shocks} shocks, seed {seed}"),
        ],
        shown=table.sort_values("var", key=abs, ascending=False, kind="stable"),
        table=table,
        table_key="contributions",
        facts={
            **figures,
            **settings,
            "student_t": student_t,
            "shrinkage": risk.shrinkage,
            "window": sample,
        },
        figure=lambda plots: plots.losses(risk, confidence),
        notes=risk.notes,
    )


@finance_command
def backtest(
    job: FinanceJob,
    prices: book.Prices,
    positions: book.Positions,
    confidence: book.Confidence = 0.99,
    days: Annotated[int, Option(help="How many of the latest days to test.")] = 250,
    window: book.Window = None,
    paths: book.Paths = book.PATHS,
    seed: book.Seed = None,
    student_t: book.StudentT = None,
    invert: book.Invert = False,
) -> CommandReport:
    """Test one-day value at risk against past losses, with Kupiec's test."""
    from veilmul import finance

    given, seed = book.read_book(job, prices, positions, None, invert=invert), book.any_seed(seed)
    test = finance.backtest(
        given.prices, given.positions, client=job.offload, confidence=confidence, days=days,
        window=window, paths=paths, seed=seed, student_t=student_t,
    )  # fmt: skip
    table = test.days.set_axis(test.days.index.date).reset_index(names="date")
    rejected = test.p_value < _SIGNIFICANCE
    verdict = f"{'rejected' if rejected else 'not rejected'} at {_SIGNIFICANCE:.0%}"
    figures = {
        name: getattr(test, name) for name in ("exceptions", "expected", "kupiec", "p_value")
    }
    return CommandReport(
        summary=[
            ("Days tested", f"{len(table):,}, {table['date'].iloc[0]} to {table['date'].iloc[-1]}"),
            ("Exceptions", f"{test.exceptions}, where {test.expected:.1f} are expected"),
            ("Kupiec's test", f"ratio {test.kupiec:.3f}, p = {test.p_value:.3g}: {verdict}"),
            ("Scenarios", f"{paths:,} paths, seed {seed}"),
        ],
        shown=table[table["exception"]].drop(columns="exception"),
        table=table,
        table_key="days",
        facts={
            **figures,
            "rejected": rejected,
            "confidence": confidence,
            "paths": paths,
            "seed": seed,
        },
        figure=lambda plots: plots.exceptions(test),
        notes=test.notes,
    )


@finance_command
def basket(
    job: FinanceJob,
    prices: book.Prices = None,
    *,
    positions: book.Positions,
    days: Annotated[int, Option(help="Trading days to expiry.")],
    strike: Annotated[
        list[float] | None,
        Option(
            metavar="PRICE", help="Repeat it for several.", show_default="nine near today's value"
        ),
    ] = None,
    rate: Annotated[float, Option(help="Yearly, continuously compounded, as a fraction.")] = 0.0,
    dividend_yield: Annotated[float, Option(help="Of every asset, in the same terms.")] = 0.0,
    days_a_year: int = 252,
    window: book.Window = None,
    paths: book.Paths = book.PATHS,
    seed: book.Seed = None,
    covariance: book.Covariance = None,
    invert: book.Invert = False,
) -> CommandReport:
    """Price European calls and puts on a basket."""
    from veilmul.cli.display import amount
    from veilmul.finance import basket_options

    given = book.read_book(job, prices, positions, covariance, invert=invert)
    seed = book.any_seed(seed)
    options = basket_options(
        **given._asdict(), client=job.offload, days=days, strikes=strike, rate=rate,
        dividend_yield=dividend_yield, days_a_year=days_a_year, window=window, paths=paths,
        seed=seed,
    )  # fmt: skip
    today, table = float(given.positions.sum()), options.reset_index()
    return CommandReport(
        summary=[
            ("Basket today", amount(today)),
            ("Expiry", f"{days:,} trading days, rate {rate:.2%}, yield {dividend_yield:.2%}"),
            ("Scenarios", f"{paths:,} paths, seed {seed}"),
        ],
        shown=table,
        table=table,
        table_key="options",
        facts={"value": today, "days": days, "rate": rate, "paths": paths, "seed": seed},
        figure=lambda plots: plots.option_prices(options),
        notes=options.attrs["notes"],
    )
