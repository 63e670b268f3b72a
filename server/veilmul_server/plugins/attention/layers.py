"""What both models are made of."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from veilmul_common.attention.recipe import Recipe
from veilmul_common.attention.samples import Batch
from veilmul_server.plugins.attention.presets import HEAD_WIDTH, Preset

DROPOUT = 0.2


class FeatureBag(nn.Module):
    """An embedding from ids of shape [batch, positions, features] to the mean of their rows."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(rows, width))

    def forward(self, ids: Tensor) -> Tensor:
        if self.training:  # the same, and quicker, but not among a program's ops
            return F.embedding_bag(ids.flatten(0, 1), self.weight).unflatten(0, ids.shape[:2])
        return F.embedding(ids, self.weight).mean(2)


class Stem(nn.Module):
    """The layer that makes one sequence: an unmarked start, patches, then hashed features."""

    def __init__(self, preset: Preset, recipe: Recipe) -> None:
        super().__init__()
        if recipe.image:
            self.patch = recipe.image.patch
            self.patches = nn.Linear(recipe.image.channels * self.patch**2, preset.width)
        if recipe.length:
            self.features = FeatureBag(recipe.buckets, preset.width)
        self.positions = FeatureBag(1 + recipe.patches + recipe.length, preset.width)
        # Where a patch lies matters as much as what it shows; where a word stands matters less.
        self.positions.weight.data[: 1 + recipe.patches] *= 20
        self.positions.weight.data[1 + recipe.patches :] *= 0.2
        self.norm = nn.LayerNorm(preset.width)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The sequence, and its privacy weights."""
        parts = [self.patches(self._cut(batch["pixels"]))] if "pixels" in batch else []
        parts += [self.features(batch["ids"])] if "ids" in batch else []
        given = [batch[name] for name in ("patch_privacy", "privacy") if name in batch]
        weights = F.pad(torch.cat(given, 1), (1, 0))
        x = F.pad(torch.cat(parts, 1), (0, 0, 1, 0))
        places = torch.arange(x.shape[1], device=x.device).expand(x.shape[0], -1)
        return self.norm(x + self.positions(places.unsqueeze(2))), weights

    def _cut(self, pixels: Tensor) -> Tensor:
        """As a convolution whose stride is its size, so no pixel reaches two positions."""
        tiles = pixels.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        return tiles.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)


class Block(nn.Module):
    """A transformer block: LayerNorm(X + MultiHead(X)), then the same with a feed-forward."""

    def __init__(self, preset: Preset) -> None:
        super().__init__()
        width = preset.width
        self.project = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, preset.feed_forward)
        self.contract = nn.Linear(preset.feed_forward, width)
        self.output_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`bias` is α/√d, as [batch, heads or 1, 1, positions]: softmax((QKᵀ + α)/√d)·V."""
        q, k, v = self.project(x).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(q, k, v, bias)
        x = self.attention_norm(x + self.merge(attended.transpose(1, 2).flatten(2)))
        return self.output_norm(x + self.contract(F.relu(self.expand(x))))


def pool(x: Tensor, shares: Tensor) -> Tensor:
    return (x * shares.unsqueeze(2)).sum(1)
