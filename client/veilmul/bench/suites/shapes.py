"""Odd and non-square shapes, and 1 to 100,000 rows."""

from collections.abc import Iterator

from veilmul.bench import products
from veilmul.bench.harness import Bench, ResultTable
from veilmul.bench.products import Case

_SHAPES = [
    (333, 777, 1),
    (333, 777, 100_000),
    (3001, 4999, 37),
    (3001, 4999, 1000),
    (11008, 4096, 512),
    (100, 16384, 4097),
]


def run(bench: Bench) -> Iterator[ResultTable]:
    shapes = _SHAPES[:1] if bench.quick else _SHAPES
    yield products.table(bench, "Shapes", [Case(*shape, pads="auto") for shape in shapes])
