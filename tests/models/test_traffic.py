"""What a model's requests show: its shapes, rounded at level 3, and nothing of its data."""

import contextlib
import re
import sys

import pytest
import torch
import transformers
from torch import nn

from support import zoo
from support.harness import TappedServer, listed_model


def requests_of(host, work):
    host.tap.record()
    work()
    return sorted((seen.request.product.rows, len(seen.message)) for seen in host.tap.products)


class Pooled(nn.Module):
    """Its layers see 197 rows for each sample, then 50 in one flat table, and then one."""

    def __init__(self):
        super().__init__()
        self.tokens, self.some, self.head = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        some = self.some(self.tokens(x).tanh()[:, :50].flatten(0, 1))
        return self.head(some.view(len(x), 50, 8).tanh().mean(1))


@pytest.mark.parametrize("alike", [range(1, 5), range(5, 9), (9, 13, 16)])
def test_batches_of_one_bucket_make_the_same_requests_forward_and_backward(server, alike):
    model = Pooled().requires_grad_(False)
    with server.connect() as client:
        remote = client.offload(model, placement="all", hide=False, pads="precomputed")

        def train(batch):
            x = torch.randn(batch, 197, 8, requires_grad=True)
            found, wanted = (torch.autograd.grad(m(x).sum(), x)[0] for m in (remote, model))
            torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)

        train(1)  # uploads the transposes
        first, *others = (requests_of(server, lambda n=n: train(n)) for n in alike)
        assert others == [first] * len(others)
        assert requests_of(server, lambda: train(max(alike) + 1)) != first


def test_a_plan_and_prepared_pads_count_the_rounded_batch(server, monkeypatch):
    model, x = Pooled().eval(), torch.randn(5, 197, 8)
    with server.connect() as client:
        options = {"placement": "all", "hide": False, "pads": "precomputed"}
        plan, remote = client.plan(model, x, **options), client.offload(model, **options)
        client.prepare(remote, x)
        monkeypatch.setattr("veilmul.core.pool.PadPool._make_on_demand", None)
        before = client.stats
        remote(x)
        used = client.stats - before
    assert plan.wire_bytes == pytest.approx(used.bytes_sent + used.bytes_received, rel=0.01)


def test_a_hosted_models_batches_of_one_bucket_make_the_same_requests(tmp_path):
    tagger = zoo.tagger()
    zoo.publish(tagger, tmp_path / "tagger")
    with TappedServer(models=tmp_path) as host, host.connect() as client:
        model = listed_model(client, "tagger")
        seen = [
            requests_of(host, lambda n=n: model(**tagger.module.inputs(n, 11))) for n in range(4, 9)
        ]
    assert seen[0] != seen[1] == seen[2] == seen[3] == seen[4]


class Clamping(nn.Module):
    """Its layers have names that usually share an input, but it writes to that in between."""

    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        x = x * 1
        q = self.q_proj(x)
        x[:, :4].clamp_(-1, 1)
        return q + self.k_proj(x) * self.v_proj(x)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("example", [None, torch.zeros(2, 8)], ids=["guessed", "traced"])
def test_a_write_between_stacked_layers_does_not_show_whether_it_changed_anything(
    server, client, mode, example
):
    model = Clamping().eval()
    remote, seen = client.offload(model, example, placement="all"), []
    for x in (torch.rand(2, 8), torch.rand(2, 8) + 1):
        with mode():
            seen.append(requests_of(server, lambda x=x: remote(x)))
            torch.testing.assert_close(remote(x), model(x), atol=1e-3, rtol=0)
    assert seen[0] == seen[1]


def test_a_transformers_model_still_shares_its_products_under_inference_mode(server, client):
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    model = transformers.BertModel(config, add_pooling_layer=False).eval()
    remote = client.offload(model, placement="all")
    with torch.inference_mode():
        assert len(requests_of(server, lambda: remote(torch.ones(1, 3, dtype=int)))) == 4


def test_rows_that_are_not_finite_take_the_same_steps_as_any(client):
    remote = client.offload(nn.Linear(8, 8).eval(), placement="all")
    good = torch.randn(3, 8)
    bad = good.index_fill(0, torch.tensor([1]), torch.nan)
    remote(good)

    def steps(x):
        """The functions of ours that run for it, in order."""
        called = []

        def note(frame, event, _):
            if event == "call" and re.search(
                "veilmul/(offload|support/arrays)", frame.f_code.co_filename
            ):
                called.append(frame.f_code.co_name)

        sys.setprofile(note)
        try:
            y = remote(x)
        finally:
            sys.setprofile(None)
        return called, y

    (usual, wanted), (unusual, found) = steps(good), steps(bad)
    assert "multiply" in usual
    assert usual == unusual
    assert found[1].isnan().all()
    assert torch.equal(found[::2], wanted[::2])
