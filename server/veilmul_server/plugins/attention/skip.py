"""Skip attention, and the skip loss."""

import torch
from torch import Tensor, nn

from veilmul_common.attention.recipe import Recipe
from veilmul_common.attention.samples import Batch
from veilmul_server.plugins.attention.layers import DROPOUT, Block, Stem, pool
from veilmul_server.plugins.attention.network import Network, cross_entropy
from veilmul_server.plugins.attention.presets import LossWeights, Preset


class SkipAttention(Network):
    """The skip-attention classifier, which has a read-out after each block."""

    def __init__(self, preset: Preset, recipe: Recipe) -> None:
        super().__init__()
        self.stem = Stem(preset, recipe)
        self.blocks = nn.ModuleList(Block(preset) for _ in range(preset.layers))
        self.dropout = nn.Dropout(DROPOUT)
        self.heads = nn.ModuleList(nn.Linear(preset.width, len(recipe.labels)) for _ in self.blocks)

    def logits(self, batch: Batch) -> Tensor:
        return self.heads[-1](self._pooled(batch)[-1])

    def losses(self, batch: Batch, targets: Tensor, weights: LossWeights) -> Tensor:
        """The skip loss. Each sample shares `skip` among the lower layers as they fit it."""
        layers = zip(self.heads, self._pooled(batch), strict=True)
        *lower, main = (cross_entropy(head(self.dropout(x)), targets) for head, x in layers)
        skipped = torch.stack(lower, 1)
        betas = weights.skip * (-skipped.detach()).softmax(1)
        return weights.classification * main + (betas * skipped).sum(1)

    def _pooled(self, batch: Batch) -> list[Tensor]:
        """Each layer's output, averaged over positions."""
        x, weights = self.stem(batch)
        outputs = [self.dropout(x)]
        for block in self.blocks:
            *lower, x = outputs
            if lower:  # the skip connections
                x = x + sum(lower[1:], lower[0]) / len(lower)
            outputs.append(block(x, weights[:, None, None]))
        shares = weights.softmax(1)
        return [pool(x, shares) for x in outputs[1:]]
