"""User attention, and the uni-loss."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from veilmul_common.attention.recipe import Recipe
from veilmul_common.attention.samples import Batch
from veilmul_server.plugins.attention.layers import DROPOUT, Block, Stem, pool
from veilmul_server.plugins.attention.network import Network, cross_entropy
from veilmul_server.plugins.attention.presets import HEAD_WIDTH, LossWeights, Preset


class Adjustment(nn.Module):
    """The learned part of α/√d, as [batch, heads, positions]. It stays within ±1."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.scores = nn.Linear(width, 2 * heads)
        nn.init.zeros_(self.scores.bias)

    def forward(self, x: Tensor, marked: Tensor) -> Tensor:
        # The marks come in after the product, so they are never a matrix's input.
        # Attention reads a bias that is contiguous along the positions faster.
        always, if_marked = self.scores(x).transpose(1, 2).contiguous().chunk(2, 1)
        return torch.tanh(always + marked.unsqueeze(1) * if_marked)


class _Pass(NamedTuple):
    logits: Tensor
    weights: Tensor
    shares: Tensor  # of the read-out's attention
    adjustments: list[Tensor]


class UserAttention(Network):
    """The user-attention classifier, whose attention follows a user's privacy weights."""

    def __init__(self, preset: Preset, recipe: Recipe, *, plain: bool = False) -> None:
        super().__init__()
        self.stem = Stem(preset, recipe)
        self.blocks = nn.ModuleList(Block(preset) for _ in range(preset.layers))
        heads = [] if plain else [preset.width // HEAD_WIDTH] * preset.layers + [1]
        self.adjustments = nn.ModuleList(Adjustment(preset.width, count) for count in heads)
        self.dropout = nn.Dropout(DROPOUT)
        self.head = nn.Linear(preset.width, len(recipe.labels))

    def logits(self, batch: Batch) -> Tensor:
        return self._run(batch).logits

    def losses(self, batch: Batch, targets: Tensor, weights: LossWeights) -> Tensor:
        """The uni-loss: cross-entropy, the attention spent on what is marked, and ‖α − α′‖²."""
        run = self._run(batch)
        total = weights.classification * cross_entropy(run.logits, targets)
        if not run.adjustments:
            return total
        exposure = (run.shares * _marked(run.weights)).sum(1)
        seen = run.weights.isfinite()
        drift = (torch.cat(run.adjustments, 1).float().square().mean(1) * seen).sum(1) / seen.sum(1)
        return total + weights.privacy * exposure + weights.attention * drift

    def _run(self, batch: Batch) -> _Pass:
        x, weights = self.stem(batch)
        if not self.adjustments:
            weights = weights.masked_fill(weights > -torch.inf, 0)
        marked, adjustments = _marked(weights), []

        def bias(layer: int, x: Tensor) -> Tensor:
            if not self.adjustments:
                return weights.unsqueeze(1)
            adjustments.append(self.adjustments[layer](x, marked))
            return weights.unsqueeze(1) + adjustments[-1]

        x = self.dropout(x)
        for layer, block in enumerate(self.blocks):
            x = block(x, bias(layer, x).unsqueeze(2))
        shares = bias(-1, x).squeeze(1).softmax(1)
        return _Pass(self.head(self.dropout(pool(x, shares))), weights, shares, adjustments)


def _marked(weights: Tensor) -> Tensor:
    """From 0 for an unmarked position to 1 under the strongest mark."""
    return 1 - weights.exp()
