"""The `veilmul` command. Each subcommand imports its heavy libraries only when it runs."""

from veilmul.cli import bench, market, models, risk, series, status
from veilmul_common.commands import new_app, run_app

app = new_app("Private, verified linear algebra on an untrusted server.", no_args_is_help=True)
app.callback()(lambda: None)
app.command()(status.status)
models.add_model_commands(app)
app.command()(bench.bench)
app.command()(risk.var)
app.command()(risk.backtest)
app.command()(risk.basket)
app.command()(market.market)
app.command()(market.bifurcation)
app.command()(series.exposures)
app.command()(series.forecast)


def main() -> None:
    run_app(app)
