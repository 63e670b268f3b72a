"""The two models and their losses."""

import math

import pytest
import torch

from support.harness import TappedServer, listed_model, relative_error
from veilmul_common.attention.recipe import Recipe
from veilmul_server.hosting.publish import make_bundle
from veilmul_server.plugins.attention import pretrained
from veilmul_server.plugins.attention.checkpoint import Checkpoint, blank_batch
from veilmul_server.plugins.attention.layers import Block
from veilmul_server.plugins.attention.network import cross_entropy
from veilmul_server.plugins.attention.presets import PRESETS, Architecture, LossWeights, Preset

KINDS = ["user-attention", "skip-attention"]
TINY = Preset(layers=3, width=128, feed_forward=32)
FUSED = Recipe(
    labels=["a", "b", "c"],
    salt="0" * 64,
    data_root="0" * 64,
    buckets=512,
    text={"column": "text", "length": 6},
    image={"column": "image", "size": 8, "patch": 4, "channels": 3},
)
TARGETS = torch.tensor([0, 2])


def network(kind):
    torch.manual_seed(0)
    return Checkpoint.untrained(Architecture(kind=kind, preset=TINY), FUSED).network.eval()


def test_a_block_computes_the_formula():
    torch.manual_seed(0)
    block, x, alpha = Block(TINY), torch.randn(1, 5, 128), -8 * torch.rand(5)
    q, k, v = (part.view(5, 2, 64).transpose(0, 1) for part in block.project(x[0]).chunk(3, 1))
    heads = ((q @ k.mT + alpha) / math.sqrt(64)).softmax(2) @ v
    y = block.attention_norm(x + block.merge(torch.cat([*heads], 1)))
    wanted = block.output_norm(y + block.contract(block.expand(y).relu()))
    assert torch.allclose(block(x, alpha.view(1, 1, 1, 5) / 8), wanted, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("marked", ["privacy", "patch_privacy"])
def test_a_mark_cuts_influence_and_the_strongest_removes_it(kind, marked):
    model, moved = network(kind), []
    for weight in (0, -1, -3, -math.inf):
        batch = blank_batch(FUSED, 1)
        batch[marked][0, 1] = weight
        before = model(**batch)
        if marked == "privacy":
            batch["ids"][0, 1] = 7
        else:
            batch["pixels"][0, :, :4, 4:] = -1
        moved.append((model(**batch) - before).norm().item())
    assert moved[0] > moved[1] > moved[2] > moved[3] == 0
    assert moved[2] < moved[0] / 4


@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_with_everything_removed_still_has_an_answer(kind):
    batch = blank_batch(FUSED, 2)
    batch["privacy"][:], batch["patch_privacy"][:] = -math.inf, -math.inf
    assert network(kind).losses(batch, TARGETS, LossWeights()).isfinite().all()


def test_the_uni_loss_has_three_weighted_terms():
    model, batch = network("user-attention"), blank_batch(FUSED, 2)
    batch["privacy"][1, :3] = -1

    def loss(a, b, c):
        return model.losses(batch, TARGETS, LossWeights(classification=a, privacy=b, attention=c))

    labels, privacy, attention = loss(1, 0, 0), loss(0, 1, 0), loss(0, 0, 1)
    assert torch.allclose(labels, cross_entropy(model(**batch), TARGETS))
    assert privacy[0] == 0 < privacy[1]
    assert (attention > 0).all()
    assert torch.allclose(loss(2, 3, 5), 2 * labels + 3 * privacy + 5 * attention)


@pytest.mark.parametrize("weight", [0, 0.3])
def test_the_skip_loss_trains_the_lower_heads(weight):
    model = network("skip-attention")
    model.losses(blank_batch(FUSED, 2), TARGETS, LossWeights(skip=weight)).sum().backward()
    assert [bool(head.weight.grad.any()) for head in model.heads] == [weight > 0, weight > 0, True]


def test_skip_connections_pass_a_dead_layer():
    model, batch = network("skip-attention"), blank_batch(FUSED, 2)
    torch.nn.init.zeros_(model.blocks[1].output_norm.weight)
    first, second = model(**batch)
    assert not torch.allclose(first, second, atol=1e-3)


def test_the_presets_have_the_published_sizes():
    user, skip = (PRESETS[kind, "paper"] for kind in KINDS)
    assert (user.layers, user.width, user.length, user.image_size) == (12, 8 * 64, 512, 224)
    assert (skip.layers, skip.width) == (3, 256)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Bert", "ViT"])
def test_weights_on_a_pretrained_model(family, tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = getattr(transformers, f"{family}Config")(
        **sizes, num_hidden_layers=2, vocab_size=20, image_size=8, patch_size=4
    )
    task = "Sequence" if family == "Bert" else "Image"
    original = getattr(transformers, f"{family}For{task}Classification")(config).eval()
    original.save_pretrained(tmp_path / "source")
    built = pretrained.build(str(tmp_path / "source"))
    x = next(iter(built.example.values()))
    other, weights = x.clone(), torch.zeros(2, 4)
    other[(slice(None), 3) if family == "Bert" else (..., slice(4, 8), slice(4, 8))] = 11
    assert torch.allclose(built.module(x, weights), original(x).logits, atol=1e-6)
    assert not built.module(x, weights).equal(built.module(other, weights))
    weights[:, 3] = -math.inf
    assert built.module(x, weights).equal(built.module(other, weights))

    make_bundle(built, "pretrained-attention").write(tmp_path / "models/m", replace=False)
    with TappedServer(models=tmp_path / "models") as host, host.connect() as client:
        found = listed_model(client, "m")(other, weights)
    assert relative_error(found, built.module(x, weights).detach()) < 1e-3
