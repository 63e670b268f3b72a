"""Width 16384, at levels 2 and 3. Without a GPU this takes about a quarter of an hour."""

from collections.abc import Iterator

from veilmul.bench import products
from veilmul.bench.harness import Bench, ResultTable
from veilmul.bench.products import Case


def run(bench: Bench) -> Iterator[ResultTable]:
    width = 64 if bench.quick else 16384
    cases = [Case(width, width), Case(width, width, rows=1), Case(width, width, level=3)]
    yield products.table(bench, "The widest", cases)
