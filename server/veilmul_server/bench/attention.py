"""Times models with and without privacy weights, and prints JSON rows."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from veilmul_common.attention.recipe import ImageInput, Recipe, TextInput
from veilmul_common.extras import has_extra
from veilmul_server.plugins.attention.checkpoint import blank_batch
from veilmul_server.plugins.attention.presets import PRESETS, Size
from veilmul_server.plugins.attention.pretrained import WeightedBert, WeightedVit
from veilmul_server.plugins.attention.user import UserAttention

Work = Callable[[], object]
Case = tuple[str, int, int, Work, Work]  # its name, batch and positions; plain, and weighted

_SECONDS = 12.0
_LEAST_PAIRS = 4


def own_case(size: Size, batch: int) -> Case:
    """Plain attention here still has the usual mask for padding."""
    preset = PRESETS["user-attention", size]
    image = ImageInput(column="image", size=preset.image_size, patch=preset.patch, channels=3)
    recipe = Recipe(
        labels=("a", "b"),
        salt="0" * 64,
        data_root="0" * 64,
        buckets=preset.buckets,
        text=TextInput(column="text", length=preset.length),
        image=image if size == "paper" else None,
    )
    plain, user = (UserAttention(preset, recipe, plain=flag).eval() for flag in (True, False))
    inputs = blank_batch(recipe, batch)
    inputs["privacy"] = _some_marked(batch, recipe.length)
    positions = 1 + recipe.patches + recipe.length
    return f"{size} preset", batch, positions, lambda: plain(**inputs), lambda: user(**inputs)


def pretrained_cases() -> Iterator[Case]:
    """Against no mask at all. The weights are random, which costs the same and no download."""
    import transformers

    bert = WeightedBert(transformers.BertModel(transformers.BertConfig(), False)).eval()
    ids, marks = torch.randint(1000, (2, 128)), _some_marked(2, 128)
    yield "BERT-base", 2, 128, lambda: bert.model(ids), lambda: bert(ids, marks)
    vit = WeightedVit(transformers.ViTModel(transformers.ViTConfig(), False)).eval()
    pixels, regions = torch.randn(1, 3, 224, 224), _some_marked(1, 196)
    yield "ViT-base", 1, 197, lambda: vit.model(pixels), lambda: vit(pixels, regions)


def measure(case: Case, seconds: float) -> dict[str, Any]:
    """In pairs that take turns to go first, so that a drift in the machine's speed cancels."""
    name, batch, positions, *works = case
    times: tuple[list[float], list[float]] = [], []
    for work in works:
        work()
    while len(times[0]) < _LEAST_PAIRS or sum(map(sum, times)) < seconds:
        for side in (0, 1) if len(times[0]) % 2 else (1, 0):
            start = time.perf_counter()
            works[side]()
            times[side].append(time.perf_counter() - start)
    return {
        "model": name,
        "batch": batch,
        "positions": positions,
        "plain_s": statistics.median(times[0]),
        "user_s": statistics.median(times[1]),
        "throughput_ratio": statistics.median(a / b for a, b in zip(*times, strict=True)),
    }


def _some_marked(batch: int, positions: int) -> torch.Tensor:
    weights = torch.zeros(batch, positions)
    weights[:, 3:9], weights[:, 20:24] = -2, -torch.inf
    return weights


def _cases(*, quick: bool) -> Iterator[Case]:
    yield own_case("small", 2 if quick else 32)
    if not quick:
        yield own_case("paper", 1)
        if has_extra("models"):
            yield from pretrained_cases()


if __name__ == "__main__":
    is_quick = "--quick" in sys.argv
    with torch.no_grad():
        rows = [measure(case, 0 if is_quick else _SECONDS) for case in _cases(quick=is_quick)]
    print(json.dumps(rows))
