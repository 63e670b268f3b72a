"""The `veilmul` command. Each subcommand imports its heavy libraries only when it runs."""

from veilmul.cli import audit, bench, market, models, predict, risk, seals, series, status
from veilmul_common.cli.commands import new_app, run_app

app = new_app("Private, verified linear algebra on an untrusted server.", no_args_is_help=True)
app.callback()(lambda: None)
for command in (
    risk.var, risk.backtest, risk.basket, market.market, market.bifurcation,
    series.exposures, series.forecast, status.status, bench.bench, audit.audit,
    models.models, predict.predict, seals.seal, seals.verify,
):  # fmt: skip
    app.command()(command)


def main() -> None:
    run_app(app)
