"""The `veilmul` command. Each subcommand imports its heavy libraries only when it runs."""

from veilmul.cli import audit, bench, models, status
from veilmul_common.commands import new_app, run_app

app = new_app("Private, verified linear algebra on an untrusted server.", no_args_is_help=True)
app.callback()(lambda: None)
app.command()(status.status)
models.add_model_commands(app)
app.command()(bench.bench)
app.command()(audit.audit)


def main() -> None:
    run_app(app)
