"""How far a model's output moves when a marked span, or region, is swapped for another."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from veilmul.attention import Example, Region, Span
from veilmul_common.attention.marks import patch_weights, token_weights
from veilmul_common.attention.samples import Encoder
from veilmul_server.plugins.attention import pretrained
from veilmul_server.plugins.attention.checkpoint import Checkpoint
from veilmul_server.training.steps import logits_of

STRENGTHS = (0, 0.5, 0.9, 0.99, 1)


def on_text(model: Checkpoint, examples: list[Example]) -> dict[float, float]:
    """The mean total variation distance, when three words give way to three of another text."""
    rng, encode = np.random.default_rng(0), Encoder(model.recipe, truncate=True)
    texts = [words for each in examples[::3] if len(words := str(each.text).split()) > 3]
    starts = [rng.integers(len(words) - 2) for words in texts]
    own = [words[at : at + 3] for words, at in zip(texts, starts, strict=True)]
    others = [own[at] for at in rng.permutation(len(own))]

    def shares(spans: list[list[str]], strength: float) -> Tensor:
        samples = []
        for words, at, span in zip(texts, starts, spans, strict=True):
            before, inside = "".join(f"{word} " for word in words[:at]), " ".join(span)
            mark = Span(len(before), len(before + inside), strength)
            samples.append(encode(Example(" ".join([before + inside, *words[at + 3 :]]), [mark])))
        return logits_of(model.network, samples).softmax(1)

    return {s: _distance(shares(own, s), shares(others, s)) for s in STRENGTHS}


def on_pretrained() -> Iterator[dict[str, Any]]:
    """Here nothing is blanked or dropped first: the weights alone do the work."""
    from sklearn.datasets import load_sample_images
    from transformers import AutoTokenizer

    name = "google-bert/bert-base-uncased"
    bert, tokenizer = pretrained.build(name).module, AutoTokenizer.from_pretrained(name)
    texts = [f"Please send the refund to {who} before Friday." for who in ("my mother", "the bank")]
    tokens = tokenizer(texts, return_offsets_mapping=True)
    places = [match.span(1) for text in texts if (match := re.search("to (.*) before", text))]
    moved = {}
    for strength in STRENGTHS:
        pairs = zip(tokens["offset_mapping"], places, strict=True)
        weights = np.stack([token_weights(each, [Span(*at, strength)]) for each, at in pairs])
        with torch.no_grad():
            a, b = bert(torch.tensor(tokens["input_ids"]), torch.tensor(weights))
        moved[strength] = float((a - b).norm() / a.norm())
    yield {"run": name, "influence": moved}

    name = "google/vit-base-patch16-224"
    vit = pretrained.build(name).module
    photos = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 127.5 - 1
    temple, flower = F.interpolate(photos, (224, 224), mode="area")
    pasted = temple.clone()
    pasted[:, 48:176, 48:176] = flower[:, 48:176, 48:176]
    moved = {}
    for strength in STRENGTHS:
        weights = patch_weights(224, 224, 14, [Region(48, 48, 176, 176, strength)])
        with torch.no_grad():
            logits = vit(torch.stack([temple, pasted]), torch.tensor(weights).expand(2, -1))
        moved[strength] = _distance(*logits.softmax(1))
    yield {"run": name, "influence": moved}


def _distance(a: Tensor, b: Tensor) -> float:
    return float((a - b).abs().sum(-1).mean() / 2)
