"""A report as plain text or as JSON. Nothing here reads markup in a user's names."""

import json
import math
from datetime import date
from typing import Any

import pandas as pd

from veilmul.cli.printing import aligned
from veilmul.cli.report import CommandReport
from veilmul.finance import Offload
from veilmul_common.sizes import size_text
from veilmul_common.text import printable

_MOST_ROWS = 50
_MOST_COLUMNS = 12


def text(report: CommandReport, offload: Offload) -> str:
    shown = report.shown.iloc[:_MOST_ROWS, :_MOST_COLUMNS]
    columns = [[str(name), *_cells(values)] for name, values in shown.items()]
    numeric = [dtype.kind in "fiu" for dtype in shown.dtypes]
    blocks = [aligned([*zip(*report.summary, strict=True)])]
    if len(shown):
        blocks.append(aligned(columns, numeric))
    closing = [*map(printable, report.notes)]
    if shown.shape != report.shown.shape:
        closing.insert(0, "The table is cut short here; --output and --json give all of it.")
    if used := _traffic(offload):
        closing.append(
            f"{used['products_checked']:,} products checked; {size_text(used['bytes_sent'])} sent "
            f"and {size_text(used['bytes_received'])} received."
        )
    return "\n\n".join(filter(None, [*blocks, "\n".join(closing)]))


def as_json(report: CommandReport, offload: Offload) -> str:
    rows = {report.table_key: _records(report.table)}
    whole = {**report.facts, **rows, "notes": report.notes, "offload": _traffic(offload)}
    return json.dumps(whole, indent=2, allow_nan=False)


def _traffic(offload: Offload) -> dict[str, int] | None:
    if (stats := offload.stats) is None:
        return None
    names = "products_checked", "bytes_sent", "bytes_received"
    return {name: getattr(stats, name) for name in names} | {
        "predicted_bytes": offload.predicted_bytes
    }


def _records(table: pd.DataFrame) -> list[dict[str, Any]]:
    def plain(value: Any) -> Any:
        return None if pd.isna(value) else str(value) if isinstance(value, date) else value

    return [{key: plain(value) for key, value in row.items()} for row in table.to_dict("records")]


def amount(value: float, beside: float | None = None) -> str:
    """Five digits of `beside`, or of the value itself, and every digit before the point."""
    size = abs(value if beside is None else beside)
    if math.isnan(value):
        return "-"
    if size and not 1e-6 < size < 1e15:
        return f"{value:.2e}"
    return f"{value:z,.{max(0, 4 - math.floor(math.log10(size or 1)))}f}"


def _cells(values: pd.Series) -> list[str]:
    if values.dtype.kind == "f":
        largest = values.abs().fillna(0).max()
        return [amount(value, largest) for value in values]
    return ["-" if pd.isna(value) else str(value) for value in values]
