"""Whole models: placement, fusing, plans and fine-tuning."""

import io
import itertools
import os
import pty
import runpy
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from torch import nn

import veilmul
from support.harness import relative_error
from support.rig import ROOT
from veilmul import InputError
from veilmul.offload import fastest


def calls_made(client, remote, local, *inputs, limit=1e-4, **keywords):
    """How many remote calls it takes to get the local result."""
    before = client.stats.calls
    found, wanted = (module(*inputs, **keywords) for module in (remote, local))
    found, wanted = (getattr(y, "logits", y).detach() for y in (found, wanted))
    assert relative_error(found, wanted) < limit
    return client.stats.calls - before


def mlp(*widths, between=nn.ReLU):
    layers = [part for a, b in itertools.pairwise(widths) for part in (nn.Linear(a, b), between())]
    return nn.Sequential(*layers[:-1]).eval()


SMALL = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.mark.parametrize("level", [2, 3])
def test_bert_with_padding_takes_four_calls_a_layer(server, level):
    model = hf.BertForTokenClassification(hf.BertConfig(**SMALL, intermediate_size=128)).eval()
    ids = torch.randint(99, (3, 11))
    batch = {"input_ids": ids, "attention_mask": torch.arange(11) < torch.tensor([[11], [5], [2]])}
    with server.connect(level=level) as client:
        for example, fuse, calls in ((None, True, 9), (batch, True, 9), (None, False, 13)):
            remote = client.offload(model, example, placement="all", fuse=fuse)
            assert calls_made(client, remote, model, **batch) == calls


@pytest.mark.parametrize(
    "build",
    [
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, initializer_range=0.2)),
        lambda: hf.LlamaForCausalLM(
            hf.LlamaConfig(
                **SMALL, intermediate_size=96, num_key_value_heads=2, initializer_range=0.2
            )
        ),
    ],
)
def test_generate_with_a_cache(client, build):
    model, prompt = build().eval(), torch.randint(3, 99, (2, 5))
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    remote = client.offload(model, placement="all")
    assert torch.equal(remote.generate(prompt, **settings), model.generate(prompt, **settings))
    assert client.stats.calls == 6 * (2 * 4 + 1)
    assert client.stats.rows == 2 * (8 * (5 + 5) + 6)  # after the prompt, one token a step


def test_the_original_is_left_alone(client):
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 4))
    model[0].requires_grad_(False)
    before, x = (
        {name: value.clone() for name, value in model.state_dict().items()},
        torch.randn(8, 64),
    )
    random_state = torch.get_rng_state()
    remote = client.offload(model, x)
    assert torch.equal(torch.get_rng_state(), random_state)
    remote(x).square().sum().backward()
    torch.optim.SGD(remote.parameters(), 0.1).step()
    assert not torch.equal(remote[2].weight, model[2].weight)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert [weight.requires_grad for weight in model.parameters()] == [False] * 2 + [True] * 4


def test_a_checkpoint_is_whole(client):
    model, file = mlp(64, 64, 64), io.BytesIO()
    torch.save(client.offload(model).state_dict(), file)
    file.seek(0)
    fresh = mlp(64, 64, 64)
    fresh.load_state_dict(state := torch.load(file))
    assert torch.equal(fresh[2].weight, model[2].weight)
    resumed = client.offload(fresh)
    resumed.load_state_dict({**state, "2.bias": torch.ones(64)})
    assert resumed[2].bias.tolist() == [1] * 64
    with pytest.raises(RuntimeError, match="weight of '2', which is on the server"):
        resumed.load_state_dict({**state, "2.weight": torch.ones(64, 64)})


def test_a_changed_original_is_noticed_when_a_gradient_needs_it(client):
    model, x = mlp(64, 64).requires_grad_(False), torch.randn(2, 64, requires_grad=True)
    remote, wanted = client.offload(model), model(x).detach()
    model[0].weight.data.zero_()
    assert relative_error(remote(x).detach(), wanted) < 1e-4
    with pytest.raises(InputError, match="has changed"):
        remote(x).sum().backward()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.depthwise = nn.Conv1d(64, 64, 3), nn.Conv1d(64, 64, 3, groups=64)
        self.narrow, self.wide = nn.Linear(64, 512), nn.Linear(512, 2048)
        self.tiny, self.learning = nn.Linear(2048, 2), nn.Linear(2, 2)
        self.eval().requires_grad_(False).learning.requires_grad_()

    def forward(self, x):
        x = self.depthwise(self.conv(x)).mean(-1)
        return self.learning(self.tiny(self.wide(self.narrow(x).relu()).relu()).relu())


@pytest.mark.parametrize(
    ("level", "options", "remote", "reasons"),
    [
        (2, {}, "conv narrow wide", {"depthwise": "depthwise", "tiny": "tiny"}),
        (2, {"placement": "all"}, "conv depthwise narrow wide tiny", {"learning": "gradients"}),
        (2, {"keep_local": ["n*"]}, "conv wide", {"narrow": "keep_local"}),
        (3, {}, "wide", {"conv": "cannot be hidden", "narrow": "too narrow to hide"}),
        (3, {"placement": "all"}, "narrow wide tiny", {"conv": "hide=False"}),
        (3, {"hide": False}, "conv narrow wide", {}),
    ],
)
def test_the_plan_says_what_then_happens(server, capsys, level, options, remote, reasons):
    model, x = Mixed(), torch.randn(5, 64, 12)
    options = {**options, "pads": "precomputed"}
    with server.connect(level=level) as client:
        plan = client.plan(model, x, **options)
        offloaded = client.offload(model, **options)
        before = client.stats
        assert calls_made(client, offloaded, model, x, limit=1e-3) == plan.round_trips
        used = client.stats - before
    layers = {layer.name: layer for layer in plan.layers}
    assert [name for name, layer in layers.items() if layer.remote] == remote.split()
    assert all(reason in layers[name].reason for name, reason in reasons.items())
    assert plan.wire_bytes == pytest.approx(used.bytes_sent + used.bytes_received, rel=0.01)
    assert min(plan.predicted_seconds, plan.local_seconds, plan.memory_bytes) > 0
    printed = capsys.readouterr().out
    assert all(
        text in printed for text in ("precomputed", f"{plan.round_trips} round trip", *layers)
    )


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (lambda: nn.Linear(64, 64), r"1 × requires gradients\. For inference, call \.eval"),
        (lambda: mlp(4, 4, 4), "2 × tiny"),
        (nn.ReLU, "no linear layers"),
    ],
)
def test_offloading_nothing_says_why(client, model, why):
    with pytest.warns(UserWarning, match=f"nothing is offloaded: .*{why}"):
        client.offload(model())


def test_a_model_taken_for_inference_cannot_be_half_trained(client):
    remote = client.offload(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)).eval())
    assert not remote(torch.randn(2, 64)).requires_grad
    with pytest.raises(InputError, match="training cannot work on the weight of '0'"):
        remote.requires_grad_()


def test_a_model_taken_for_inference_does_not_train_nothing_in_silence(client):
    model, x = mlp(64, 64, 4), torch.randn(2, 64, requires_grad=True)
    remote = client.offload(model).train()
    with warnings.catch_warnings(action="error"):
        loss = remote(x).sum()
    with pytest.warns(UserWarning, match="trains none of this offloaded module"):
        loss.backward()
    remote[2].requires_grad_()
    with warnings.catch_warnings(action="error"):  # in both, the caller chose what learns
        for chosen in (remote, client.offload(model.requires_grad_(False))):
            chosen(x).sum().backward()


@pytest.mark.parametrize(
    "options",
    [
        {"placement": "best"},
        {"keep_local": "0"},
        {"keep_local": ["9"]},
        {"drop": ["1"]},
        {"hide": 0},
    ],
)
def test_bad_options(client, options):
    with pytest.raises(InputError, match=f"{next(iter(options))}="):
        client.offload(mlp(64, 64, 64), **options)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.masked = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return (x @ self.plain.weight.T).relu() @ self.masked.weight.tril().T


def test_another_op_on_a_remote_weight_names_the_layer_or_keeps_it_local(client):
    model, x = Masked().eval(), torch.randn(3, 64)
    with pytest.raises(InputError, match=r"tril.* of 'masked'.*keep_local=\['masked'\]"):
        client.offload(model)(x)
    assert calls_made(client, client.offload(model, x), model, x) == 1
    assert calls_made(client, client.offload(model, keep_local=["masked"]), model, x) == 1
    with pytest.raises(InputError, match=r"'plain' expects inputs of shape \(\.\.\., 64\)"):
        client.offload(model)(x[:, 1:])
    with pytest.raises(InputError, match="'plain' expects floats"):
        client.offload(model)(x.long())


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(64, 64), nn.Linear(64, 80)

    def forward(self, x, change=False):
        x = x.clone()
        left = self.left(x).relu_()
        if change:
            x.mul_(-2)
        return torch.cat((left, self.right(x)), dim=-1)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_layers_that_share_an_input_go_as_one_only_while_it_is_unchanged(client, mode):
    model, x = Branches().eval(), torch.randn(3, 64, requires_grad=True)
    remote = client.offload(model, x)
    with mode():
        assert calls_made(client, remote, model, x) == 1
        assert calls_made(client, remote, model, x, change=True) == 2


def test_a_stack_serves_many_threads(client):
    model, batches = Branches().eval(), torch.randn(32, 3, 64)
    remote = client.offload(model, batches[0])
    with ThreadPoolExecutor(8) as pool:
        found = torch.stack(list(pool.map(remote, batches)))
    assert relative_error(found, model(batches).detach()) < 1e-4
    assert client.stats.calls == 32


@pytest.mark.filterwarnings("ignore:backward.. trains none")
@pytest.mark.parametrize("with_example", [False, True])
def test_consecutive_layers_merge(client, with_example):
    model, x = mlp(64, 96, 128, 80, between=nn.Dropout), torch.randn(3, 64, requires_grad=True)
    remote = client.offload(model, x if with_example else None)
    assert calls_made(client, remote, model, x) == 1
    found, wanted = (torch.autograd.grad(m(x).square().sum(), x)[0] for m in (remote, model))
    assert relative_error(found, wanted) < 1e-4
    assert calls_made(client, client.offload(model, fuse=False), model, x) == 3


def test_a_merged_chain_is_still_right_when_used_otherwise(client):
    model, x = mlp(64, 96, 80, between=nn.Identity), torch.randn(3, 64)
    remote = client.offload(model)
    assert relative_error(remote[0](x).numpy(), model[0](x).detach()) < 1e-6
    for module in (model, remote):
        module[0].bias.data += 1
    calls_made(client, remote, model, x)
    for module in (model, remote):
        module[0].bias.data -= 1
        module[0].register_forward_hook(lambda _, __, y: y.mul_(2))
    calls_made(client, remote, model, x)


def test_a_result_that_is_also_read_elsewhere_is_not_merged_away(client):
    class Residual(Masked):
        def forward(self, x):
            x = self.plain(x)
            return x + self.masked(x)

    model, x = Residual().eval(), torch.randn(3, 64)
    assert calls_made(client, client.offload(model, x), model, x) == 2


def test_dropping_activations_merges_more_and_reports_the_change(client):
    model, x = mlp(64, 96, 128, 80), torch.randn(30, 64)
    linear = nn.Sequential(model[0], model[2], model[3], model[4])
    change = relative_error(linear(x).detach(), model(x).detach())
    with pytest.warns(UserWarning, match=f"by {change:.1%}"):
        remote = client.offload(model, x, drop=["1"])
    assert calls_made(client, remote, linear, x) == 2
    assert isinstance(model[1], nn.ReLU)
    assert client.plan(model, x, drop=["1"]).output_change == pytest.approx(change, rel=1e-3)


def test_fastest_follows_the_measurements_call_by_call(client, monkeypatch):
    model = mlp(256, 256)
    monkeypatch.setattr(fastest, "may_win", lambda *_: True)
    monkeypatch.setattr(fastest, "best_time", lambda _: 1.0)
    monkeypatch.setattr(fastest, "remote_time", lambda _, rows, **__: 2.0 if rows < 256 else 0.1)
    remote = client.offload(model, placement="fastest")
    assert [calls_made(client, remote, model, torch.randn(n, 256)) for n in (1, 300)] == [0, 1]
    monkeypatch.setattr(fastest, "remote_time", lambda *_, **__: 0.95)
    with pytest.warns(UserWarning, match="measured to be quicker here"):
        assert type(client.offload(model, placement="fastest")[0].weight) is nn.Parameter


def test_prepare_makes_all_of_a_calls_pads_and_sends_nothing(server, monkeypatch):
    model, x = Mixed(), torch.randn(5, 64, 12)
    with server.connect() as client:
        remote = client.offload(model, hide=False)
        before = client.stats
        client.prepare(remote, x, calls=2)
        assert (client.stats - before).messages == 0
        monkeypatch.setattr("veilmul.core.pool.PadPool._make_on_demand", None)
        assert [calls_made(client, remote, model, x) for _ in range(2)] == [3, 3]


def test_fine_tuning_follows_the_local_run(client):
    example = runpy.run_path(str(ROOT / "examples" / "fine_tune.py"))
    local, private = example["compare"](client, steps=20)
    assert local[-1] < 0.7 * local[0]
    assert private == pytest.approx(local, rel=2e-3)
    assert client.stats.calls > 20 * 3


def test_set_up_shows_a_bar_only_on_a_terminal(server):
    script = f"""
import torch, veilmul
with veilmul.connect({server.address!r}, insecure=True, level=2) as client:
    client.offload(torch.nn.Linear(64, 64).eval())
"""
    ours, theirs = pty.openpty()
    subprocess.run(
        [sys.executable, "-c", script], stderr=theirs, env={**os.environ, "TERM": "xterm"}
    )
    assert b"Offloading" in os.read(ours, 1 << 16)
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""


def test_a_lie_in_any_layer_stops_the_model(server, client):
    remote, replies = client.offload(mlp(64, 64, 64, 64)), iter(range(3))
    server.tap.falsify(lambda rows, _: rows[::-1] if next(replies) == 1 else None)
    with pytest.raises(veilmul.IntegrityError):
        remote(torch.randn(2, 64))
    assert next(replies) == 2  # the third layer was never called
