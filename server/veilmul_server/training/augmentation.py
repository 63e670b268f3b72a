"""Random variations of training samples."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from veilmul_common.attention.hashing import Ids
from veilmul_common.attention.marks import mark_weight
from veilmul_common.attention.samples import Sample

Synonyms = Mapping[bytes, Ids]
"""From the bytes of a word's features to those of each word that can take its place."""

_WORD_RATE = 0.1
_MARK_RATE = 0.25
_IMAGE_RATE = 0.1
_JITTER = 0.12


def vary_text(sample: Sample, synonyms: Synonyms, longest: int, rng: np.random.Generator) -> Sample:
    """Delete words, insert one again elsewhere, and replace some with synonyms."""
    order = np.flatnonzero(rng.random(len(sample.ids)) >= _WORD_RATE)
    if not order.size:
        return sample
    if len(order) < longest and rng.random() < 2 * _WORD_RATE:
        order = np.insert(order, rng.integers(len(order) + 1), rng.choice(order))
    ids = sample.ids[order]
    for word in ids if synonyms else ():
        if (others := synonyms.get(word.tobytes())) is not None and rng.random() < 2 * _WORD_RATE:
            word[:] = rng.choice(others)
    return replace(sample, ids=ids, weights=sample.weights[order])


def mark_at_random(sample: Sample, rng: np.random.Generator) -> Sample:
    """Most training data has no marks. These teach a model the ones that it will meet."""
    if rng.random() >= _MARK_RATE:
        return sample
    name = "weights" if len(sample.weights) else "patch_weights"
    weights = getattr(sample, name).copy()
    start = rng.integers(max(1, len(weights)))
    span = weights[start : start + rng.integers(1, 4)]
    np.minimum(span, mark_weight(rng.random(), len(span)), out=span)
    return replace(sample, **{name: weights})


def jitter(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Each picture a little turned, scaled and shifted."""
    changes = torch.from_numpy(rng.uniform(-_JITTER, _JITTER, (len(pixels), 2, 3))).float()
    grid = F.affine_grid(torch.eye(2, 3) + changes, [*pixels.shape], align_corners=False)
    return F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


def mix_images(pixels: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Now and then one of CutOut, CutMix and Mosaic. `targets` are shares of each label."""
    choice = int(rng.random() / _IMAGE_RATE)
    ways = cut_out, cut_mix, mosaic
    return ways[choice](pixels, targets, rng) if choice < len(ways) else (pixels, targets)


def cut_out(pixels: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    return pixels.masked_fill(_boxes(pixels, rng), -1), targets


def cut_mix(pixels: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """A box from the next picture, and its label in proportion."""
    boxes = _boxes(pixels, rng)
    shares = boxes.float().mean((2, 3))
    return torch.where(boxes, pixels.roll(1, 0), pixels), targets.lerp(targets.roll(1, 0), shares)


def mosaic(pixels: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Four pictures, each shrunk into a corner round a random centre."""
    size = pixels.shape[-1]
    top, left = rng.integers(max(1, size // 3), size - size // 3, 2).tolist()
    corners = [(h, w) for h in (top, size - top) for w in (left, size - left)]
    tiles = [F.adaptive_avg_pool2d(pixels.roll(n, 0), each) for n, each in enumerate(corners)]
    shares = [targets.roll(n, 0) * h * w / size**2 for n, (h, w) in enumerate(corners)]
    joined = torch.cat([torch.cat(tiles[:2], 3), torch.cat(tiles[2:], 3)], 2)
    return joined, torch.stack(shares).sum(0)


def _boxes(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """[batch, 1, size, size], true inside a square of up to half the size."""
    count, size = len(pixels), pixels.shape[-1]
    sides = rng.integers(1, size // 2 + 1, (count, 1))
    places = np.arange(size) - rng.integers(0, size - sides + 1, (2, count, 1))
    rows, columns = torch.from_numpy((places >= 0) & (places < sides))
    return rows[:, None, :, None] & columns[:, None, None, :]
