"""Square matrices from 256 to 8192 wide, or the one case that --shape describes."""

from collections.abc import Iterator

from veilmul.bench import products
from veilmul.bench.harness import Bench, ResultTable
from veilmul.bench.products import Case


def run(bench: Bench) -> Iterator[ResultTable]:
    widths = (256,) if bench.quick else (256, 1024, 4096, 8192)
    cases = [Case(width, width, rows) for rows in (4096, 1) for width in widths]
    yield products.table(bench, "Widths", [Case(**bench.case)] if bench.case else cases)
