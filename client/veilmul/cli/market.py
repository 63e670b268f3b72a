"""`veilmul market` and `veilmul bifurcation`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from typer import Argument, Option

from veilmul.cli.book import Seed, any_seed
from veilmul.cli.job import FinanceJob, finance_command
from veilmul.cli.report import CommandReport
from veilmul_common.errors import InputError

if TYPE_CHECKING:
    from veilmul.finance import MarketModel

Model = Annotated[
    Path | None,
    Argument(
        metavar="[MODEL]",
        help="The columns regime, from, market and offset, and one column a market. "
        "Without it, a built-in example.",
    ),
]
Markets = Annotated[int, Option(help="In the built-in example.")]


@finance_command
def market(
    job: FinanceJob,
    model: Model = None,
    markets: Markets = 8,
    steps: int = 200,
    scenarios: Annotated[int, Option(help="Each starts at random within ±1.")] = 16,
    starts: Annotated[
        Path | None, Option(help="Your own starts: a row a scenario, a column a market.")
    ] = None,
    seed: Seed = None,
    compare: Annotated[bool, Option("--compare", help="Repeat each step in NumPy.")] = False,
) -> CommandReport:
    """Step a discontinuous piecewise-linear market model."""
    from veilmul.finance import read_starts, simulate_market

    chosen, seed = _model(job, model, markets), any_seed(seed)
    if taken := {"scenario", "step"}.intersection(chosen.markets):
        raise InputError(f"rename the market {min(taken)!r}: the result has a column of that name")
    first = read_starts(starts, chosen, job.spelling) if starts else scenarios
    run = simulate_market(
        chosen, client=job.offload, steps=steps, starts=first, seed=seed, compare=compare
    )
    table = run.states.reset_index()
    table.insert(2, "regime", run.regimes.to_numpy())
    shares = run.regimes.value_counts(sort=False, normalize=True).rename("share of steps")
    escaped = int(run.regimes.xs(steps, level="step").isna().sum())
    summary = [
        _describe(chosen),
        ("Scenarios", f"{len(table) // (steps + 1):,} of {steps:,} steps, seed {seed}"),
        ("Escaped to infinity", f"{escaped:,}"),
    ]
    facts: dict[str, object] = {"steps": steps, "seed": seed, "escaped": escaped}
    if run.comparison is not None:
        worst = facts["comparison"] = run.comparison.max().to_dict()
        summary += [
            ("Largest error in a step", f"{worst['step_error']:.1e}"),
            ("Largest drift from NumPy", f"{worst['drift']:.1e}"),
            ("Most in another regime", f"{worst['other_regime']:,.0f}"),
        ]
    return CommandReport(
        summary=summary,
        shown=shares.reset_index(),
        table=table,
        table_key="states",
        facts=facts,
        figure=lambda plots: plots.trajectories(run, chosen.thresholds),
    )


@finance_command
def bifurcation(
    job: FinanceJob,
    model: Model = None,
    markets: Markets = 8,
    gains: Annotated[
        tuple[float, float], Option(metavar="LOW HIGH", help="A gain scales every regime's matrix.")
    ] = (0.8, 1.15),
    points: Annotated[int, Option(min=2, max=100_000, help="How many gains.")] = 128,
    settle: Annotated[int, Option(help="Steps to discard.")] = 150,
    steps: Annotated[int, Option(help="Steps to keep.")] = 50,
    seed: Seed = None,
) -> CommandReport:
    """Show where a piecewise-linear market settles as its gain changes."""
    from veilmul import finance

    if not -1e100 < gains[0] < gains[1] < 1e100:
        raise InputError("--gains takes two finite numbers, the lower first")
    chosen, seed = _model(job, model, markets), any_seed(seed)
    indices = finance.bifurcation(
        chosen,
        np.linspace(*gains, points),
        client=job.offload,
        settle=settle,
        steps=steps,
        seed=seed,
    )
    some = indices.iloc[np.unique(np.linspace(0, points - 1, 11).round().astype(int))]
    ranges = some.agg(["min", "max"], axis=1).set_axis(["lowest", "highest"], axis=1)
    return CommandReport(
        summary=[
            _describe(chosen),
            ("Gains", f"{points:,}, {steps:,} steps kept after {settle:,}, seed {seed}"),
        ],
        shown=ranges.reset_index(),
        table=indices.melt(value_name="index", ignore_index=False).reset_index(),
        table_key="points",
        facts={"settle": settle, "steps": steps, "seed": seed},
        figure=lambda plots: plots.bifurcation_diagram(indices),
    )


def _model(job: FinanceJob, path: Path | None, markets: int) -> "MarketModel":
    from veilmul.finance import linked_markets, read_market_model

    return read_market_model(path, job.spelling) if path else linked_markets(markets)


def _describe(model: "MarketModel") -> tuple[str, str]:
    return "Model", f"{len(model.markets):,} markets, {len(model.regimes):,} regimes"
