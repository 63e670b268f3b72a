"""Whole networks through `offload`, at level 2 with the default placement."""

import contextlib
import functools
import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import veilmul
from veilmul.bench import networks, products
from veilmul.bench.echo import Echo
from veilmul.bench.harness import Bench, ResultTable, Row, mean, median, time_calls
from veilmul.client import session_of
from veilmul.offload import calls

_NOTE = (
    "One 224×224 image or 128 tokens, random weights, against float32 PyTorch. layer cpu is the "
    "client's CPU time inside offloaded layers with pads ready, and grpc cpu is what bare gRPC "
    "spends on as many bytes in as many messages and round trips."
)


def run(bench: Bench) -> Iterator[ResultTable]:
    names = ["LSTM-CRF"] if bench.quick else [*networks.IMAGE_MODELS, *networks.TEXT_MODELS]
    products.warm_up(bench)
    with Echo(bench) as echo, torch.inference_mode():
        yield ResultTable("Models", _NOTE, [_measure(bench, echo, name) for name in names])


def _measure(bench: Bench, echo: Echo, name: str) -> Row:
    model, x = networks.build(name)
    seconds = 0.02 if bench.quick else 0.3
    wanted = networks.logits(model(x))
    local = median(time_calls(lambda: model(x), seconds=seconds))
    with bench.connect(level=2) as client:
        remote = client.offload(model)
        prepare, setup = functools.partial(client.prepare, remote, x), client.stats.seconds["setup"]
        found, before = networks.logits(remote(x)), client.stats
        session_of(client).budget.drop_pads()  # no pads come free
        timings = time_calls(lambda: remote(x), seconds=seconds)
        used, all_in = client.stats - before, mean(timings)
        ready = median(time_calls(lambda: remote(x), before=prepare, seconds=seconds))
        layer_cpu, traffic = _cpu_in_layers(client, remote, x)
    bare = median(time_calls(lambda: [*map(echo.stream, traffic)], seconds=seconds)).cpu
    return {
        "model": name,
        "local_s": local.wall,
        "all_in_s": all_in.wall,
        "ready_s": ready.wall,
        "speedup": local.wall / all_in.wall,
        "ready_speedup": local.wall / ready.wall,
        "cpu_ratio": all_in.cpu / local.cpu,
        "setup_s": setup,
        "round_trips": used.calls // len(timings),
        "wire_bytes": (used.bytes_sent + used.bytes_received) // len(timings),
        "layer_cpu_s": layer_cpu,
        "grpc_cpu_s": bare,
        "layers_over_grpc": layer_cpu / bare,
        "error": float((found - wanted).norm() / wanted.norm()),
    }


def _cpu_in_layers(
    client: veilmul.Client, remote: nn.Module, x: Tensor
) -> tuple[float, list[list[bytes]]]:
    """The median of three runs, and echo requests that match each remote call."""
    threads = torch.get_num_threads()
    spent: list[float] = []
    traffic: list[list[bytes]] = []

    @contextlib.contextmanager
    def timed() -> Iterator[None]:
        before, start = client.stats, time.process_time()
        yield
        spent[-1] += time.process_time() - start
        traffic.append(Echo.messages_like(client.stats - before))

    torch.set_num_threads(1)  # its idle threads spin, and would be counted
    for _ in range(3):
        client.prepare(remote, x)
        time.sleep(0.3)  # and so do those of the BLAS that made the pads
        spent.append(0.0)
        traffic.clear()
        token = calls.around_each.set(timed)
        remote(x)
        calls.around_each.reset(token)
    torch.set_num_threads(threads)
    return sorted(spent)[1], traffic
