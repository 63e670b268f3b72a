"""`veilmul predict`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from veilmul.cli.connection import DealerConnection, with_dealer_connection
from veilmul.client import Client
from veilmul_common.cli.option_groups import option_group
from veilmul_common.cli.table_options import TableOptions
from veilmul_common.errors import InputError
from veilmul_common.extras import require_extra

if TYPE_CHECKING:
    from veilmul.attention import Classifier, Example
    from veilmul_common.tables import Table


@with_dealer_connection
@option_group("reading", TableOptions)
def predict(
    connection: DealerConnection,
    reading: TableOptions,
    model: Annotated[str, Argument(help="The name of a hosted model.")],
    data: Annotated[Path, Argument(help="A table with the columns that it was trained on.")],
    output: Annotated[Path | None, Option(help="Write to .csv, .xlsx or .parquet.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A column to copy to the result.")
    ] = None,
    root: Annotated[str | None, Option(help="The model's root, from its publisher.")] = None,
    level: Annotated[int, Option(min=0, max=3, help="Below 2, the server sees the data.")] = 3,
    models: Annotated[Path | None, Option(help="Serve this folder of bundles here.")] = None,
    detected: Annotated[
        float, Option(min=0, max=1, help="The mark on card numbers, IBANs, e-mails and phones.")
    ] = 1.0,
    truncate: Annotated[bool, Option("--truncate", help="Cut long texts short.")] = False,
) -> None:
    """Classify a table's rows with a hosted attention model, masked and checked."""
    require_extra("attention")
    require_extra("torch")
    if (connection.server is None) == (models is None):
        raise InputError("name either a server, with --server or VEILMUL_SERVER, or --models")
    if not data.is_file():
        raise InputError(f"there is no file {str(data)!r}")

    import pandas as pd

    from veilmul.attention import Classifier
    from veilmul.cli.printing import aligned, show
    from veilmul_common.attention.rows import read_examples
    from veilmul_common.tables import TABLE_SUFFIXES, check_output, read_table, write_table

    if output:
        check_output(output, TABLE_SUFFIXES, [data, *connection.files])
    with connection.open(level=level, **({"models": models} if models else {})) as client:
        classifier = Classifier(client, model, root=root)
        table = read_table(data, classifier.recipe.columns, reading.spelling)
        examples = read_examples(table, classifier.recipe, data.parent)
        columns = _naming_columns(table, classifier, keep or [], [*examples])
        shares = classifier.probabilities(examples.values(), detected=detected, truncate=truncate)
        columns["prediction"] = [classifier.recipe.labels[at] for at in shares.argmax(1)]
        columns["probability"] = shares.max(1).astype(float).round(4).tolist()
        _print_summary(client, classifier, [*examples.values()])
    if output:
        write_table(pd.DataFrame(columns), output)
    if as_json:
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        print(json.dumps(rows, indent=2))
    elif not output:
        show(aligned([[name, *cells] for name, cells in columns.items()]))


def _naming_columns(
    table: "Table", classifier: "Classifier", keep: list[str], rows: list[int]
) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {"row": table.body.rows[rows].tolist()}
    series = classifier.recipe.series
    for column in map(table.column, [series.date, *keep] if series else keep):
        name, cells = table.names[column], table.texts(column)
        is_taken = name in ("row", "prediction", "probability")
        columns[f"{name} (input)" if is_taken else name] = [cells[row] for row in rows]
    return columns


def _print_summary(client: Client, classifier: "Classifier", examples: list["Example"]) -> None:
    recipe, checked = classifier.recipe, client.stats.products_checked
    marked = sum(bool(example.marks or example.regions) for example in examples)
    lines = [
        f"{len(examples):,} rows, {marked:,} with your marks, at level {client.level}; "
        f"{checked:,} products checked.",
        f"The model names its training data by the root {recipe.data_root}.",
    ]
    if recipe.privacy:
        lines.append(f"It reports {recipe.privacy}.")
    print(*lines, sep="\n", file=sys.stderr)
