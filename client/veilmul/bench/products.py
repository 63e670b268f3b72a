"""Timing one matrix and batch, remotely and locally."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import veilmul
from veilmul.bench.echo import Echo
from veilmul.bench.harness import (
    Bench,
    MemoryWatch,
    ResultTable,
    Row,
    Timing,
    mean,
    median,
    time_calls,
)
from veilmul.client import session_of
from veilmul.core.scheme import Precision
from veilmul.secret.pads.catalog import PadChoice
from veilmul_common.arrays import Array
from veilmul_common.protocol.params import RING_DEGREE

NOTE = (
    "local is the faster of float32 NumPy and PyTorch. all-in counts pads, masking, transfer and "
    "checks; ready has the pads made beforehand. speedup is local time over Veilmul's, and "
    "cpu ratio is the client's all-in CPU time over local's. grpc ratio is the same for bare gRPC "
    "with TLS on as many bytes and messages: the least that cpu ratio could be."
)


@dataclass(frozen=True)
class Case:
    """One matrix, batch and mode to be timed."""

    outputs: int
    inputs: int
    rows: int = RING_DEGREE
    level: int = 2
    pads: PadChoice = "lattice"
    precision: Precision = "standard"


def gaussian(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def measure(bench: Bench, echo: Echo, case: Case) -> Row:
    w, x = gaussian(case.outputs, case.inputs), gaussian(case.rows, 1, case.inputs)[:, 0]
    seconds = 0.05 if bench.quick else 1.0
    memory = MemoryWatch()
    with bench.connect(level=case.level) as client:
        matrix = client.upload(w, pads=case.pads, precision=case.precision)
        setup = client.stats
        first_rows = matrix(x)[:16].copy()
        before = client.stats
        shares_blocks = case.rows < RING_DEGREE
        if shares_blocks:  # or pads left over from the warm-up would come free
            session_of(client).budget.drop_pads()
        timings = time_calls(lambda: matrix(x), seconds=3 * seconds)
        all_in = mean(timings) if shares_blocks else median(timings)
        used, peak = client.stats - before, memory.growth(beyond=4 * case.rows * case.outputs)
        # At once, because a shared host's speed drifts.
        local = _time_local(x, w, seconds)
        traffic = Echo.messages_like(used, calls=len(timings))
        bare = mean(time_calls(lambda: echo.stream(traffic), seconds=seconds / 2))
        try:
            prepare = functools.partial(matrix.prepare, case.rows)
            ready = median(time_calls(lambda: matrix(x), before=prepare, seconds=seconds)).wall
        except veilmul.InputError:  # so many pads do not fit in memory
            ready = None
    wanted = x[:16].astype(np.float64) @ w.T
    return {
        "shape": f"{case.outputs}×{case.inputs}",
        "rows": case.rows,
        "mode": f"L{case.level} {matrix.pads}{' high' if case.precision == 'high' else ''}",
        "local_s": local["float32"].wall,
        "float64_s": local["float64"].wall,
        "bfloat16_s": local["bfloat16"].wall,
        "all_in_s": all_in.wall,
        "ready_s": ready,
        "speedup": local["float32"].wall / all_in.wall,
        "ready_speedup": ready and local["float32"].wall / ready,
        "client_cpu_s": all_in.cpu,
        "cpu_ratio": all_in.cpu / local["float32"].cpu,
        "grpc_ratio": bare.cpu / local["float32"].cpu,
        "wire_bytes": (used.bytes_sent + used.bytes_received) // used.calls,
        "round_trips": used.calls // len(timings),
        "setup_s": setup.seconds["setup"],
        "peak_bytes": peak,
        "error": float(np.linalg.norm(first_rows - wanted) / np.linalg.norm(wanted)),
        "stages": {stage: spent / used.calls for stage, spent in used.seconds.items()},
    }


def _time_local(x: Array, w: Array, seconds: float) -> dict[str, Timing]:
    def timed(x: Any, w: Any) -> Timing:
        return median(time_calls(lambda: x @ w.T, seconds=seconds / 2))

    both = timed(x, w), timed(torch.from_numpy(x), torch.from_numpy(w))
    return {
        "float32": Timing(min(t.wall for t in both), min(t.cpu for t in both)),
        "float64": timed(x.astype(np.float64), w.astype(np.float64)),
        "bfloat16": timed(torch.from_numpy(x).bfloat16(), torch.from_numpy(w).bfloat16()),
    }


def warm_up(bench: Bench) -> None:
    """Load every kernel, so that the first case's set-up time and memory are its own."""
    with bench.connect(level=3) as client:
        for hide in (True, False):
            client.upload(gaussian(8, 40), pads="lattice", hide=hide)(gaussian(2, 40))


def table(bench: Bench, title: str, cases: list[Case]) -> ResultTable:
    warm_up(bench)
    with Echo(bench) as echo:
        return ResultTable(title, NOTE, [measure(bench, echo, case) for case in cases])
