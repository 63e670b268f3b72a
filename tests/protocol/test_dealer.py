"""Pads from a second server."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import veilmul
from support.harness import (
    TappedServer,
    assert_no_pad_twice,
    forbid_own_pads,
    gaussian,
    relative_error,
    uniformity,
)
from veilmul_server.identity.tenants import Tenants


@pytest.fixture(scope="module")
def _dealer():
    with TappedServer() as dealer:
        yield dealer


@pytest.fixture
def dealer(_dealer, monkeypatch):
    forbid_own_pads(monkeypatch)
    yield _dealer
    _dealer.tap.reset()


@pytest.mark.parametrize("precision", ["standard", "high"])
def test_the_same_bits_as_without_pads(server, dealer, rng, precision):
    w, x = gaussian(rng, 700, 600), gaussian(rng, 700, 600)
    with server.connect(level=2, dealer=dealer.address) as client, server.connect(level=0) as plain:
        matrix = client.upload(w, precision=precision)
        assert matrix.pads == "dealer"
        assert np.array_equal(matrix(x), plain.upload(w, precision=precision)(x))


def test_each_server_sees_only_its_half(server, dealer, rng):
    w = gaussian(rng, 30, 64)
    for host in (server, dealer):
        host.tap.record()
    with server.connect(dealer=dealer.address, user="ada") as client:
        matrix = client.upload(w)
        assert not matrix(np.zeros((256, 64))).any()
        assert relative_error(matrix(np.ones(64)), w.sum(axis=1)) < 1e-3
    assert [part.message for part in server.tap.parts] == [
        part.message for part in dealer.tap.parts
    ]
    keys = [seen.request.product.pad_key for seen in dealer.tap.products]
    assert len(set(keys)) == len(keys) > 0
    assert not any(seen.values.size for seen in dealer.tap.products)
    assert not any(key in b"".join(server.tap.everything) for key in keys)
    assert uniformity(np.concatenate([s.values for s in server.tap.products]).reshape(-1, 8)) < 8


@pytest.mark.parametrize("level", [2, 3])
@pytest.mark.parametrize("byte", [0, 4, -1])
def test_a_lying_dealer(server, dealer, rng, level, byte):
    def flip(rows, _):
        rows[:, byte] ^= 0x80

    dealer.tap.falsify(flip)
    with server.connect(level=level, dealer=dealer.address) as client:
        with pytest.raises(veilmul.IntegrityError):
            client.upload(gaussian(rng, 5, 8))(np.ones(8))
        assert client.closed


@pytest.mark.parametrize("level", [2, 3])
@pytest.mark.parametrize("kind", ["matrix", "convolution"])
def test_a_dealers_reply_is_checked_before_any_row_is_masked_with_it(server, dealer, level, kind):
    layer = nn.Linear(4, 5) if kind == "matrix" else nn.Conv2d(4, 6, 3, groups=2)
    for byte in range(5):
        dealer.tap.falsify(
            lambda rows, _, byte=byte: rows ^ (np.arange(rows.shape[1]) == byte) * np.uint8(0x80)
        )
        with server.connect(level=level, dealer=dealer.address) as client:
            remote = client.offload(layer.eval(), placement="all", hide=kind == "matrix")
            server.tap.record()
            with pytest.raises(veilmul.IntegrityError):
                remote(torch.ones(1, 4, 4, 4))
        assert server.tap.products == []


def test_pads_are_fetched_ahead_of_need(server, dealer, rng):
    with server.connect(level=2, dealer=dealer.address) as client:
        matrix = client.upload(gaussian(rng, 5, 8))
        dealer.tap.record()
        matrix(np.ones(8))
        deadline = time.monotonic() + 20
        while len(dealer.tap.products) < 2:  # the second comes with no call waiting for it
            assert time.monotonic() < deadline
            time.sleep(0.01)
        for _ in range(16):
            matrix(np.ones(8))
        assert len(dealer.tap.products) == 2


def test_no_pad_twice_under_threads_and_a_dealer_that_lost_the_matrix(server, dealer, rng):
    sizes = rng.integers(1, 400, 60)
    with server.connect(level=2, dealer=dealer.address) as client, ThreadPoolExecutor(8) as pool:
        matrix = client.upload(gaussian(rng, 3, 16))
        dealer.store.expire(0)
        server.tap.record()
        assert not any(y.any() for y in pool.map(lambda n: matrix(np.zeros((n, 16))), sizes))
    assert_no_pad_twice(server.tap.products, sizes.sum())


def test_an_offloaded_module_and_its_gradients(server, dealer):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(72, 5)).eval()
    x = torch.randn(2, 3, 5, 5, requires_grad=True)
    with server.connect(dealer=dealer.address) as client:
        remote = client.offload(model, placement="all", hide=False)
        found, wanted = (torch.autograd.grad(m(x).square().sum(), x)[0] for m in (remote, model))
        assert client.stats.calls == 4
    assert relative_error(found, wanted) < 1e-4


def test_one_deployment_cannot_be_both(server):
    with TappedServer(deployment="one") as first, TappedServer(deployment="one") as replica:
        alias = server.address.replace("127.0.0.1", "localhost")
        for host, dealer in ((first, replica.address), (server, server.address), (server, alias)):
            with pytest.raises(veilmul.InputError, match="another operator"):
                host.connect(dealer=dealer)


def test_the_dealer_never_gets_the_servers_token(dealer):
    tenants = Tenants()
    token = tenants.add_token("desk")
    dealer.tap.record()
    with TappedServer(tenants=tenants) as guarded:
        with guarded.connect(token=token, dealer=dealer.address) as client:
            client.upload(np.eye(2))([1, 2])
        assert token.encode() not in b"".join(dealer.tap.everything)
        own = veilmul.Endpoint(guarded.address, token=token, insecure=True)
        dealer.connect(dealer=own).close()


def test_dealer_pads_need_a_dealer(server):
    with server.connect() as client, pytest.raises(veilmul.InputError, match="dealer="):
        client.upload(np.eye(2), pads="dealer")


def test_local_starts_both():
    with veilmul.local(dealer=True) as client:
        matrix = client.upload([[1.0, 2.0]])
        assert (matrix.pads, matrix([3, 4]).round(5)) == ("dealer", 11)
