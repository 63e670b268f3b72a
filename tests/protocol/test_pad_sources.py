"""What every source of pads must do, and the stock that hands pads out."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import numpy as np
import pytest
import torch
from torch import nn

from support.harness import TappedServer, gaussian
from veilmul.client import session_of
from veilmul.core.costs import Costs
from veilmul.secret.pads.catalog import SOURCES, PadChoice
from veilmul.secret.pads.source import PadKind, PadSource
from veilmul.secret.pads.stock import Pads, PadStock

NAMES = [source.name for source in SOURCES]


@pytest.fixture(scope="module")
def _dealer():
    with TappedServer() as dealer:
        yield dealer


@pytest.fixture
def dealer(_dealer, monkeypatch):
    # How many pads for later calls arrive from a dealer is a matter of timing.
    monkeypatch.setattr("veilmul.core.pool.PadPool._fetch_ahead", lambda *_: None)
    return _dealer


def moved(stats):
    return stats.bytes_sent + stats.bytes_received


def test_the_typed_names_are_the_sources():
    assert set(get_args(PadChoice)) == {"auto", *NAMES}
    assert set(get_args(PadKind)) == {"none", *NAMES}


def test_a_source_cannot_leave_its_costs_out():
    class Free(PadSource):
        def set_up(self, *_):
            pass

    with pytest.raises(TypeError, match="costs"):
        Free(None)


@pytest.mark.parametrize("pads", NAMES)
@pytest.mark.parametrize(("hide", "precision"), [(False, "high"), (True, "standard")])
def test_the_costs_are_the_bytes_and_memory_then_taken(server, dealer, rng, pads, hide, precision):
    with server.connect(dealer=dealer.address) as client:
        matrix = client.upload(gaussian(rng, 300, 50), pads=pads, hide=hide, precision=precision)
        costs, set_up, budget = (
            Costs(matrix._remote.scheme),
            client.stats,
            session_of(client).budget,
        )
        assert costs.setup_bytes == pytest.approx(moved(set_up), rel=0.01)
        assert costs.own_memory + costs.shared_memory == budget.limit - budget.beside_hints
        matrix(gaussian(rng, 64, 50))
        assert costs.call_bytes(64) == pytest.approx(moved(client.stats - set_up), rel=0.01)


def test_a_plan_counts_a_dealers_bytes(server, dealer):
    model, x = nn.Linear(200, 300).eval(), torch.randn(64, 200)
    with server.connect(level=2, dealer=dealer.address) as client:
        plan, remote = client.plan(model, x), client.offload(model)
        before = client.stats
        remote(x)
        assert plan.wire_bytes == pytest.approx(moved(client.stats - before), rel=0.01)


def numbered_stock(sizes):
    stock, numbers = PadStock(), itertools.count()

    def number(pads):
        pads.inputs[:, 0] = pads.outputs[:, 0] = [next(numbers) for _ in range(pads.rows)]

    for rows in sizes:
        stock.make(number, Pads(*np.empty((3, rows, 1), np.uint64)))
    return stock


def test_each_pad_leaves_a_stock_once_and_with_its_product(rng):
    sizes = rng.integers(1, 50, 200)
    stock = numbered_stock(sizes)
    with ThreadPoolExecutor(8) as threads:
        taken = list(threads.map(stock.take, sizes[::-1]))
    inputs, outputs, _ = (
        np.concatenate(side).ravel().tolist() for side in zip(*taken, strict=True)
    )
    assert inputs == outputs
    assert (sorted(inputs), stock.rows) == (list(range(sizes.sum())), 0)


def test_moving_pads_twice_does_not_copy_them():
    fetched, stock = numbered_stock([5]), PadStock()
    fetched.move_to(stock)
    fetched.move_to(stock)
    assert (fetched.rows, stock.rows) == (0, 5)
