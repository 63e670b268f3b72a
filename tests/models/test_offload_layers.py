"""Each kind of layer, offloaded: its outputs, its gradients and its number of remote calls."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import veilmul
from support.harness import relative_error, uniformity


def floats(outputs):
    return [y for y in tree_leaves(outputs) if torch.is_tensor(y) and y.is_floating_point()]


def assert_same(client, layer, *inputs, calls, limit=1e-4, options=(), **keywords):
    """Outputs and input gradients agree with the local layer's."""
    layer = layer.eval().requires_grad_(False)
    remote = client.offload(layer, placement="all", **dict(options))
    results = []
    for module in (layer, remote):
        leaves = floats(inputs)
        for x in leaves:
            x.requires_grad_()
        before = client.stats.calls
        outputs = floats(module(*inputs, **keywords))
        made = client.stats.calls - before
        loss = sum(
            (y.double() * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in outputs
        )
        results.append([*outputs, *torch.autograd.grad(loss, leaves)])
    assert made == calls
    for wanted, found in zip(*results, strict=True):
        assert found.dtype == wanted.dtype
        assert relative_error(found.detach().double(), wanted.detach().double()) < limit


@pytest.mark.parametrize(
    ("dtype", "limit"),
    [(torch.float16, 2e-3), (torch.bfloat16, 1e-2), (torch.float32, 1e-4), (torch.float64, 1e-8)],
)
def test_linear_and_convolution_in_every_type(client, dtype, limit):
    x, image = torch.randn(2, 3, 20).to(dtype), torch.randn(2, 4, 6, 7).to(dtype)
    assert_same(client, nn.Linear(20, 9).to(dtype), x, calls=1, limit=limit)
    assert_same(client, nn.Conv2d(4, 6, 3, groups=2).to(dtype), image, calls=1, limit=limit)


@pytest.mark.parametrize("level", [0, 2, 3])
def test_gradients_at_every_level(server, level):
    with server.connect(level=level) as client:
        assert_same(client, nn.Linear(20, 9), torch.randn(5, 20), calls=1)
        layer, image = nn.Conv2d(3, 4, 3), torch.randn(3, 3, 5, 5)
        assert_same(client, layer, image, calls=1, options={"hide": False})


@pytest.mark.filterwarnings("ignore:backward.. trains none")
def test_gradients_are_masked_and_checked_too(server):
    with server.connect() as client:
        layer = client.offload(nn.Linear(64, 64).eval(), placement="all")
        x = torch.ones(256, 64, requires_grad=True)
        loss = layer(x).sum()
        server.tap.record()
        loss.backward(retain_graph=True)
        for received in (server.tap.parts, server.tap.products):
            assert uniformity(np.concatenate([seen.values for seen in received]).reshape(-1, 8)) < 8
        server.tap.falsify(lambda rows, _: rows[::-1])
        with pytest.raises(veilmul.IntegrityError):
            loss.backward()


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@given(
    kernel=pairs,
    stride=pairs,
    padding=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    dilation=pairs,
    channels=st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 3)),
    size=st.tuples(st.integers(1, 3), st.integers(7, 12), st.integers(7, 12)),
)
def test_any_convolution(client, kernel, stride, padding, dilation, channels, size):
    inputs, outputs, groups = channels
    layer = nn.Conv2d(inputs * groups, outputs * groups, kernel, stride, padding, dilation, groups)
    assert_same(client, layer, torch.randn(size[0], inputs * groups, *size[1:]), calls=1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 5, stride=2, padding=3, dilation=2, groups=2), (3, 4, 30)),
        (lambda: nn.Conv1d(4, 6, 4, padding="same"), (4, 30)),
        (lambda: nn.Conv2d(4, 6, (2, 3), padding="same", bias=False), (4, 9, 8)),
        (lambda: nn.Conv2d(4, 6, 3, padding="valid"), (1, 4, 9, 8)),
        (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 9, 8)),
        (lambda: nn.Sequential(nn.Conv2d(4, 6, 1, stride=2), nn.ReLU(inplace=True)), (2, 4, 9, 8)),
    ],
)
def test_convolution_options(client, layer, shape):
    assert_same(client, layer(), torch.randn(shape), calls=1)


def test_a_convolution_sends_the_image_masked_and_not_its_patches(server, client):
    layer = client.offload(nn.Conv2d(8, 8, 5, padding=2).eval(), placement="all")
    server.tap.record()
    assert layer(torch.zeros(4, 8, 32, 32)).shape == (4, 8, 32, 32)
    (seen,) = server.tap.products
    assert seen.values.size == 4 * 8 * 32 * 32 * 5
    assert uniformity(seen.values.reshape(-1, 5)) < 8


@pytest.mark.parametrize("byte", [0, 4, 5 * 17, 5 * 4 * 25 - 1])
def test_every_position_of_a_convolution_is_checked(server, client, byte):
    layer = client.offload(nn.Conv2d(4, 4, 3, padding=1, groups=2).eval(), placement="all")

    def flip(rows, _):
        rows[-1, byte] ^= 0x80

    server.tap.falsify(flip)
    with pytest.raises(veilmul.IntegrityError):
        layer(torch.randn(2, 4, 5, 5))


def test_a_convolution_cannot_overflow_and_scales_each_sample_alone(client):
    layer = nn.Conv2d(16, 2, 3, padding=1, bias=False).eval()
    nn.init.ones_(layer.weight)
    scales = torch.tensor([1e-30, 1, 1e30]).view(3, 1, 1, 1)
    found = client.offload(layer, placement="all")(scales * torch.ones(16, 6, 6)) / scales
    assert relative_error(found, layer(torch.ones(3, 16, 6, 6)).detach()) < 1e-4


def test_a_sample_too_large_for_one_message_goes_in_pieces(client, monkeypatch):
    monkeypatch.setattr("veilmul.offload.layers._MOST_VALUES", 1100)
    layer = nn.Conv2d(4, 4, 3, stride=2, padding=1, dilation=(2, 1))
    assert_same(client, layer, torch.randn(2, 4, 23, 31), calls=4)


def test_a_kernel_serves_more_sizes_than_it_keeps_pads_for(client):
    layer = nn.Conv1d(2, 2, 3).eval()
    remote = client.offload(layer, placement="all")
    for length in [*range(3, 12), 3]:
        x = torch.randn(1, 2, length)
        assert relative_error(remote(x), layer(x).detach()) < 1e-4
    assert remote(torch.ones(0, 2, 5)).shape == (0, 2, 3)


def test_attention(client):
    x, memory = torch.randn(2, 5, 16), torch.randn(2, 7, 16)
    mask = torch.arange(7) >= torch.tensor([[7], [4]])
    attention = nn.MultiheadAttention(16, 4, batch_first=True)
    assert_same(client, attention, x, x, x, calls=2)
    assert_same(client, attention, x, memory, memory, key_padding_mask=mask, calls=3)
    apart = nn.MultiheadAttention(16, 4, kdim=6, vdim=10)
    assert_same(client, apart, x, torch.randn(3, 5, 6), torch.randn(3, 5, 10), calls=4)


def test_a_stock_encoder_with_a_padding_mask_leaves_its_fused_path(client):
    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(3, 6, 16)
    mask = torch.arange(6) >= torch.tensor([[6], [4], [1]])
    remote = client.offload(encoder, placement="all", keep_local=["layers.0"])
    with torch.inference_mode():
        found, wanted = (module(x, src_key_padding_mask=mask) for module in (remote, encoder))
    assert client.stats.calls == 4
    assert relative_error(found[~mask], wanted[~mask]) < 1e-4


@pytest.mark.parametrize(
    ("layer", "calls"),
    [
        (lambda: nn.LSTM(8, 12), 1 + 5),
        (lambda: nn.LSTM(8, 12, 2, bidirectional=True, batch_first=True), 2 * (1 + 2 * 3)),
        (lambda: nn.LSTM(8, 12, bias=False, proj_size=4), 1 + 2 * 5),
        (lambda: nn.GRU(8, 12, 2, dropout=0.5), 2 * (1 + 5)),
        (lambda: nn.GRU(8, 12, bias=False, bidirectional=True), 1 + 2 * 5),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers(client, layer, calls):
    assert_same(client, layer(), torch.randn(5, 3, 8), calls=calls)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_and_one_product_for_all_steps(client, kind):
    layer = kind(64, 64, 2, bidirectional=True).eval()
    packed = pack_padded_sequence(torch.randn(9, 4, 64), [3, 9, 1, 6], enforce_sorted=False)
    found = client.offload(layer)(packed)
    assert client.stats.calls == 2
    for y, wanted in zip(floats(found), floats(layer(packed)), strict=True):
        assert relative_error(y, wanted.detach()) < 1e-4


def test_a_row_that_is_not_finite_spoils_only_itself_and_changes_no_call(server, client):
    layer, x = nn.Linear(8, 8).eval(), torch.randn(4, 8)
    remote = client.offload(layer, placement="all")
    x[2, 3] = torch.inf
    server.tap.record()
    y = remote(x)
    assert [seen.request.product.rows for seen in server.tap.products] == [4]
    assert y[2].isnan().all()
    assert relative_error(y[[0, 1, 3]], layer(x)[[0, 1, 3]].detach()) < 1e-4


def test_a_model_can_be_converted_and_copied(client):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.LSTM(8, 4)).eval()
    remote, x = client.offload(model, placement="all"), torch.randn(3, 8)
    wanted = model(x)[0].detach()
    doubled = copy.deepcopy(remote).double()
    assert (remote[0].weight.dtype, doubled[0].weight.dtype) == (torch.float32, torch.float64)
    assert relative_error(doubled(x.double())[0], wanted) < 1e-4
    assert relative_error(remote.to("cpu", torch.float16)(x.half())[0], wanted) < 1e-2
    assert client.stats.calls == 2 * (1 + 1 + 3)
    assert "RemoteWeight('0'" in repr(remote[0].weight)
