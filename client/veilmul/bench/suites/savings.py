"""Each way of saving round trips or work, against its absence, at level 2."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor, nn

from veilmul.bench import products
from veilmul.bench.harness import Bench, ResultTable, Row, mean, median, time_calls
from veilmul.net.pipeline import chunk_rows
from veilmul.secret.freivalds import Check

_DELAY, _BANDWIDTH = 0.005, 1e9


def run(bench: Bench) -> Iterator[ResultTable]:
    products.warm_up(bench)
    linked = dataclasses.replace(bench, delay=_DELAY, bandwidth=_BANDWIDTH)
    width, layers = (64, 1) if bench.quick else (2048, 12)
    torch.manual_seed(0)
    bert = hf.BertModel(hf.BertConfig(num_hidden_layers=layers), add_pooling_layer=False).eval()
    chain = nn.Sequential(*(nn.Linear(width, width) for _ in range(3))).eval()
    mlp = nn.Sequential(chain[0], nn.ReLU(), chain[1], nn.ReLU(), chain[2]).eval()
    ids, x, apart = torch.randint(30_000, (1, 16)), torch.randn(16, width), {"fuse": False}
    with torch.inference_mode():
        rows = [
            _options(linked, "shared inputs: BERT-base, 16 tokens", bert, ids, {}, apart),
            _options(linked, f"merging: 3 layers of {width}, 16 rows", chain, x, {}, apart),
            _options(linked, "the same, with 2 ReLUs dropped", mlp, x, {"drop": ["1", "3"]}, {}),
            *_pipelining_and_checks(linked, width),
            _fastest(bench, "fastest, against local: BERT-base", bert, ids),
            _fastest(bench, f"fastest, against local: 3 layers of {width}", mlp, x),
        ]
    note = "Over a link of 5 ms and 1 Gbit/s, except the last two rows, which are on loopback."
    yield ResultTable("Savings", note, rows)


def _row(what: str, with_it: tuple[float, int], without: tuple[float, int]) -> Row:
    return {
        "what": what,
        "with_s": with_it[0],
        "without_s": without[0],
        "gain": without[0] / with_it[0],
        "round_trips": f"{with_it[1]} for {without[1]}",
    }


def _timed(bench: Bench, client: Any, work: Callable[[], object]) -> tuple[float, int]:
    before = client.stats.calls
    work()
    calls = client.stats.calls - before
    return mean(time_calls(work, seconds=0.02 if bench.quick else 1)).wall, calls


def _options(bench: Bench, what: str, model: nn.Module, x: Tensor, *choices: dict[str, Any]) -> Row:
    def timed(options: dict[str, Any]) -> tuple[float, int]:
        with bench.connect(level=2) as client, warnings.catch_warnings(action="ignore"):
            remote = client.offload(model, x, pads="precomputed", **options)
            client.prepare(remote, x, calls=1 if bench.quick else 24)
            return _timed(bench, client, lambda: remote(x))

    return _row(what, timed(choices[0]), timed(choices[1]))


def _pipelining_and_checks(bench: Bench, width: int) -> list[Row]:
    w, x = products.gaussian(width, width), products.gaussian(2 * width, width)
    integers = (w * 1000).astype(np.int32)
    with bench.connect(level=2) as client:
        matrix = client.upload(w, pads="lattice")
        batch = _timed(bench, client, lambda: matrix(x))
        # A call of one chunk has nothing to overlap.
        chunks = np.split(x, range(0, len(x), chunk_rows(1, 8 * width))[1:])
        serial = _timed(bench, client, lambda: [*map(matrix, chunks)])
        kept = _timed(bench, client, lambda: matrix(x[0]))
        remade = _timed(bench, client, lambda: (Check(width, width).absorb(integers), matrix(x[0])))  # type: ignore[func-returns-value]
    return [
        _row(f"pipelining: {len(x):,} rows of {width}", batch, serial),
        _row(f"check vectors kept: 1 row of {width}", kept, remade),
    ]


def _fastest(bench: Bench, what: str, model: nn.Module, x: Tensor) -> Row:
    with bench.connect(level=2) as client, warnings.catch_warnings(action="ignore"):
        remote = client.offload(model, placement="fastest")
        calls, seconds = _timed(bench, client, lambda: remote(x))[1], 0.01 if bench.quick else 0.3
        # In turns, so that a busy moment falls on both alike.
        turns = [
            [
                median(time_calls(functools.partial(each, x), seconds=seconds))
                for each in (remote, model)
            ]
            for _ in range(5)
        ]
    ours, local = (median(list(column)).wall for column in zip(*turns, strict=True))
    return _row(what, (ours, calls), (local, 0))
