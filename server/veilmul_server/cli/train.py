"""`veilmul-server train`."""

import inspect
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from veilmul_common.attention.recipe import validated
from veilmul_common.cli.option_groups import Command, option_group, parameters_but, show_parameters
from veilmul_common.cli.table_options import TableOptions
from veilmul_common.errors import InputError
from veilmul_common.extras import require_extra
from veilmul_common.models.manifest import require_model_name
from veilmul_server.plugins.attention.presets import Kind
from veilmul_server.training.settings import Settings

RECORDS = ("checkpoint.safetensors", "seal.json", "report.json", "report.png")


def _settings_as_options(command: Command) -> Command:
    options = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.default,
            annotation=Annotated[field.annotation, Option(help=field.description)],
        )
        for name, field in Settings.model_fields.items()
        if not field.is_required()
    ]
    return show_parameters(command, [*parameters_but(command, "options"), *options])


@option_group("reading", TableOptions)
@_settings_as_options
def train(
    model: Annotated[Kind, Argument(metavar="MODEL", help="user-attention or skip-attention.")],
    data: Annotated[Path, Argument(help="A labelled table: CSV, Excel or Parquet.")],
    *,
    models: Annotated[Path, Option(envvar="VEILMUL_MODELS", help="The folder of bundles.")],
    name: Annotated[str | None, Option(help="For clients; by default the model's.")] = None,
    records: Annotated[
        Path | None,
        Option(help="A folder for the checkpoint, seal and report.", show_default="NAME.training"),
    ] = None,
    replace: Annotated[bool, Option("--replace", help="Overwrite bundle and records.")] = False,
    reading: TableOptions,
    **options: Any,
) -> None:
    """Train a model on this machine, write its bundle and print its root."""
    require_extra("train")
    given = {option: value for option, value in options.items() if value is not None}
    settings = validated(Settings, {"model": model, **given}, "bad options")
    name = name or model
    require_model_name(name)

    from veilmul_common.tables import check_output
    from veilmul_common.text import printable
    from veilmul_server.hosting.bundle import require_room
    from veilmul_server.hosting.publish import make_bundle
    from veilmul_server.training.run import Training

    records = records or Path(f"{name}.training")
    require_room(models / name, replace=replace)
    checkpoint, seal, scores, plot = files = [records / each for each in RECORDS]
    if records.resolve().is_relative_to(models.resolve()):
        raise InputError("the records tell of the data, so keep --records out of --models")
    if not replace and any(file.exists() for file in files):
        raise InputError(f"{printable(records)} holds an earlier run. --replace overwrites it")
    training = Training(data, settings, reading.spelling)
    models.mkdir(parents=True, exist_ok=True)
    records.mkdir(0o700, parents=True, exist_ok=True)
    inputs = [data, *(value for value in given.values() if isinstance(value, Path))]
    for file in files:
        check_output(file, [file.suffix], inputs)
    for file in files:  # or an interrupted run would leave a mixture of two
        file.unlink(missing_ok=True)
    training.seal.write(seal)
    try:
        trained, report = training.run(checkpoint)
    except KeyboardInterrupt:
        if checkpoint.exists():
            words = [model, checkpoint, "--name", name, "--models", models]
            if replace:
                words.append("--replace")
            rescue = printable(f"veilmul-server publish {shlex.join(map(str, words))}")
            print(f"Interrupted. To use the last checkpoint: {rescue}", file=sys.stderr)
        raise
    print(report.text(), file=sys.stderr)
    report.write(scores)
    report.plot(plot)
    bundle = make_bundle(trained.hosted(), model)
    bundle.write(models / name, replace=replace)
    print(f"Published {name}; its report is in {printable(records)}. Its root:", file=sys.stderr)
    print(bundle.root.hex())
