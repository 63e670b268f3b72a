"""Remembering the file and row that a value came from, for messages."""

import json

import pandas as pd

from veilmul_common.tables import Table

_FILE, _ROWS = "veilmul.file", "veilmul.rows"


def remember(data: pd.DataFrame | pd.Series, table: Table) -> None:
    """`data` has one row for each of the table's."""
    # As text, because pandas deep-copies attrs in every operation and saves them as JSON.
    rows = dict(zip(map(str, data.index), table.body.rows.tolist(), strict=True))
    data.attrs.update({_FILE: table.body.source, _ROWS: json.dumps(rows)})


def place(data: pd.DataFrame | pd.Series, argument: str, label: object = None) -> str:
    """The file and the row of `label`, or the argument's name if `data` came from no file."""
    row = json.loads(data.attrs.get(_ROWS, "{}")).get(str(label))
    source = data.attrs.get(_FILE, argument)
    return source if row is None else f"{source}, row {row}"
