"""Fixed costs: a small call, a new process, and memory as a batch grows."""

import pickle
import subprocess
import sys
from collections.abc import Iterator

from veilmul.bench import products
from veilmul.bench.echo import Echo
from veilmul.bench.harness import Bench, MemoryWatch, ResultTable, Row, mean, median, time_calls
from veilmul.bench.products import gaussian

_IMPORTS = """
import grpc, numba, numpy, platformdirs, google.protobuf.descriptor_pool
import cryptography.hazmat.primitives.ciphers, cryptography.hazmat.primitives.kdf.hkdf
"""
_FIRST_PRODUCT = """
import pickle, sys, numpy, veilmul
with veilmul.connect(**pickle.load(sys.stdin.buffer)) as client:
    client.upload(numpy.tri(64, dtype="f4") + 1)(numpy.ones(64, "f4"))
"""


def run(bench: Bench) -> Iterator[ResultTable]:
    seconds = 0.05 if bench.quick else 1.0
    products.warm_up(bench)
    yield ResultTable(
        "Memory", "Peak growth beyond input and output, at width 1024.", _memory(bench)
    )
    with Echo(bench) as echo:
        rows = _small_call(bench, echo, seconds)
    yield ResultTable(
        "Fixed costs", "Veilmul beside its floor.", [*rows, _first_product(bench, seconds)]
    )


def _compare(what: str, ours: float, floor: str, theirs: float) -> Row:
    return {
        "what": what,
        "veilmul_s": ours,
        "floor": floor,
        "floor_s": theirs,
        "ratio": ours / theirs,
    }


def _small_call(bench: Bench, echo: Echo, seconds: float) -> list[Row]:
    x, message = gaussian(256), echo.message(256 * 8, 256 * 5)
    with bench.connect(level=2) as client:
        matrix = client.upload(gaussian(256, 256), pads="lattice")
        works = (lambda: matrix(x), lambda: echo.call(message), lambda: echo.stream([message]))
        # In turns, so that a busy moment falls on all alike.
        turns = [[mean(time_calls(work, seconds=seconds / 4)) for work in works] for _ in range(5)]
    ours, unary, streamed = (median(list(column)).wall for column in zip(*turns, strict=True))
    return [
        _compare("one row, width 256", ours, "unary echo", unary),
        _compare("one row, width 256", ours, "echo on an open stream", streamed),
    ]


def _first_product(bench: Bench, seconds: float) -> Row:
    options = pickle.dumps(vars(bench.endpoint))

    def timed(script: str) -> float:
        command = [sys.executable, "-P", "-c", script]
        subprocess.run(command, input=options, check=True)  # fills Numba's cache and the disk's
        runs = time_calls(
            lambda: subprocess.run(command, input=options, check=True), seconds=seconds
        )
        return median(runs).wall

    return _compare(
        "a new process's first product", timed(_FIRST_PRODUCT), "imports", timed(_IMPORTS)
    )


def _memory(bench: Bench) -> list[Row]:
    width, counts = (64, (1000, 10_000)) if bench.quick else (1024, (10_000, 100_000))
    x, rows = gaussian(max(counts), width), []
    watch = MemoryWatch()
    with bench.connect(level=2) as client:
        matrix = client.upload(gaussian(width, width), pads="lattice")
        for count in counts:
            output_bytes = max(matrix(x[:count]).nbytes for _ in range(3))
            rows.append({"rows": count, "peak_bytes": watch.growth(beyond=output_bytes)})
    return rows
