"""Every level, pad source and precision."""

from collections.abc import Iterator

from veilmul.bench import products
from veilmul.bench.harness import Bench, ResultTable
from veilmul.bench.products import Case
from veilmul.secret.pads.catalog import PadChoice

_SOURCES: tuple[PadChoice, ...] = ("lattice", "precomputed")


def run(bench: Bench) -> Iterator[ResultTable]:
    size = (32, 32, 8) if bench.quick else (2048, 2048, 512)
    cases = [Case(*size, level) for level in (0, 1)]
    cases += [Case(*size, level, pads) for level in (2, 3) for pads in _SOURCES]
    cases += [Case(*size, level, precision="high") for level in (2, 3)]
    yield products.table(bench, "Levels, pads and precisions", cases)
