"""The same product over networks slower than loopback."""

import dataclasses
from collections.abc import Iterator

from veilmul.bench import products
from veilmul.bench.harness import Bench, ResultTable
from veilmul.bench.products import Case

_LINKS = [(0.002, 1e9), (0.001, 10e9), (0.020, 1e9)]


def run(bench: Bench) -> Iterator[ResultTable]:
    width = 64 if bench.quick else 4096
    cases = [Case(width, width, rows) for rows in (1024, 1)]
    rows = []
    for delay, bandwidth in _LINKS[:1] if bench.quick else sorted(_LINKS):
        slowed = dataclasses.replace(bench, delay=delay, bandwidth=bandwidth)
        link = f"{delay * 1e3:g} ms, {bandwidth / 1e9:g} Gbit/s"
        rows += [{"link": link, **row} for row in products.table(slowed, "", cases).rows]
    yield ResultTable("Links", products.NOTE, rows)
