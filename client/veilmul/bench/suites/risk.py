"""Monte Carlo value at risk with a dense covariance of 5,000 and 10,000 assets, at level 3."""

import time
from collections.abc import Iterator

import numpy as np
import pandas as pd

from veilmul.bench import products
from veilmul.bench.harness import Bench, ResultTable, Row, Timing, time_once
from veilmul.finance import Offload, Watcher
from veilmul.finance.model import RiskModel, from_covariance, ordered_book
from veilmul.finance.risk import tail
from veilmul.finance.scenarios import Scenarios
from veilmul_common.arrays import Floats

NOTE = (
    "Drawing shocks, the product, full revaluation and the 99% tail, with the matrix hidden. "
    "local is the same code with float64 NumPy's dense product. Factoring the covariance (fit) is "
    "counted on neither side. all-in and cpu ratio include encrypting and uploading the matrix; "
    "path cpu ratio leaves that out, and is what cpu ratio tends to with more paths. error is the "
    "relative difference in value at risk."
)
_FACTORS = 20


class _Clock(Watcher):
    uploaded = 0.0

    def planned(self, rows: int) -> None:
        self.uploaded = time.process_time()


def run(bench: Bench) -> Iterator[ResultTable]:
    with bench.connect() as client:
        # A server without a GPU would take half an hour over the longer run.
        paths = 20_480 if client.status().device == "CPU" else 102_400
    sizes, paths = ((48, 96), 1000) if bench.quick else ((5_000, 10_000), paths)
    products.warm_up(bench)
    yield ResultTable("Risk", NOTE, [measure(bench, assets, paths) for assets in sizes])


def measure(bench: Bench, assets: int, paths: int) -> Row:
    model, values, fit = _fitted(assets)
    found = []

    def job(offload: Offload) -> Timing:
        def work() -> None:
            found.append(tail(-Scenarios(paths, 0).profits(model, values, 1, offload), 0.99).var)

        time.sleep(0.15)  # BLAS threads spin after their last product, and would be counted
        return time_once(work)

    local, clock = job(Offload(None)), _Clock()
    with bench.connect(level=3) as client:
        remote = job(Offload(client, watcher=clock))
        paths_cpu, stats = time.process_time() - clock.uploaded, client.stats
    return {
        "shape": f"{assets}×{assets}",
        "rows": paths,
        "mode": "L3 risk",
        "fit_s": fit.wall,
        "local_s": local.wall,
        "all_in_s": remote.wall,
        "speedup": local.wall / remote.wall,
        "wire_bytes": stats.bytes_sent + stats.bytes_received,
        "error": abs(found[1] / found[0] - 1),
        "local_cpu_s": local.cpu,
        "client_cpu_s": remote.cpu,
        "setup_cpu_s": remote.cpu - paths_cpu,
        "cpu_ratio": remote.cpu / local.cpu,
        "path_cpu_ratio": paths_cpu / local.cpu,
        "stages": stats.seconds,
    }


def _fitted(assets: int) -> tuple[RiskModel, Floats, Timing]:
    """A long-short book. The covariance is dense, and its structure is not made use of."""
    rng = np.random.default_rng(assets)
    loadings = rng.normal(0.001, 0.003, (assets, _FACTORS))
    matrix = loadings @ loadings.T
    matrix[np.diag_indices(assets)] += rng.uniform(0.005, 0.02, assets) ** 2
    book = ordered_book(pd.Series(rng.normal(1e4, 1e5, assets)))
    models = []
    fit = time_once(lambda: models.append(from_covariance(pd.DataFrame(matrix, copy=False), book)))
    return models[0], book.to_numpy(), fit
