"""Showing results: Markdown tables and a plot."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl
from matplotlib.figure import Figure

from veilmul.bench.harness import ResultTable, median, time_calls
from veilmul_common import __version__
from veilmul_common.sizes import ceil_div, size_text
from veilmul_common.text import counted

_WIDEST_TABLE = 11  # columns
_COPIED_BYTES = 256 << 20  # more than any cache holds
_NAMING = ("link", "shape", "rows", "mode", "model")


def describe_machine(client_cores: list[int]) -> dict[str, Any]:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    blas = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    return {
        "cpu": names[0] if names else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "client_cores": len(client_cores),
        "memory_copy": f"{_copy_speed() / 1e9:.1f} GB/s",
        "blas": ", ".join(
            f"{pool['internal_api']} {pool.get('architecture', '')}" for pool in blas
        ),
        "veilmul": __version__,
        **{name: version(name) for name in ("numpy", "torch", "grpcio")},
    }


def _copy_speed() -> float:
    """Bytes a second on one core. The client is bound by memory, where a local product is not."""
    source, target = np.ones(_COPIED_BYTES, np.uint8), np.ones(_COPIED_BYTES, np.uint8)
    return _COPIED_BYTES / median(time_calls(lambda: np.copyto(target, source), seconds=0.1)).wall


def markdown(table: ResultTable) -> str:
    """A wide table is split, with the columns that name a row repeated."""
    keys = [key for key, value in table.rows[0].items() if not isinstance(value, dict)]
    naming = [key for key in keys if key in _NAMING] if len(keys) > _WIDEST_TABLE else []
    others = [key for key in keys if key not in naming]
    step = ceil_div(len(others), 2) if naming else len(others)
    blocks = [_grid(table, naming + others[at : at + step]) for at in range(0, len(others), step)]
    return "\n\n".join([f"## {table.title}", table.note, *blocks]) + "\n"


def plot(tables: list[ResultTable], path: Path) -> None:
    rows = [row for table in tables for row in table.rows if "speedup" in row]
    figure = Figure(figsize=(9, 1.5 + 0.4 * len(rows)), layout="constrained")
    axes = figure.subplots()
    series = {
        "all-in time": [row["speedup"] for row in rows],
        "time with pads ready": [row.get("ready_speedup") or float("nan") for row in rows],
        "client CPU time": [1 / row["cpu_ratio"] for row in rows],
    }
    for (label, values), marker in zip(series.items(), "oxs", strict=True):
        axes.plot(values, range(len(rows)), marker, label=label)
    names = [", ".join(_name(key, row[key]) for key in _NAMING if key in row) for row in rows]
    axes.set_yticks(range(len(rows)), names)
    axes.set(xscale="log", xlabel="local ÷ Veilmul (right of the line, offloading wins)")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=110)


def _name(key: str, value: Any) -> str:
    return counted(value, "row") if key == "rows" else str(value)


def _grid(table: ResultTable, keys: list[str]) -> str:
    heads = [key.removesuffix("_s").removesuffix("_bytes").replace("_", " ") for key in keys]
    lines = [heads, *([_cell(key, row.get(key)) for key in keys] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cell(key: str, value: Any) -> str:
    if value is None:
        return "-"
    if key.endswith("_bytes"):
        return size_text(value)
    if key.endswith("_s"):
        scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
        return f"{_figure(value * scale)} {unit}"
    if isinstance(value, float):
        return _figure(value)
    return f"{value:,}" if isinstance(value, int) else str(value)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"
