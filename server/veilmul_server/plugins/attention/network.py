"""What training and publishing need of a model."""

import torch.nn.functional as F
from torch import Tensor, nn

from veilmul_common.attention.samples import Batch
from veilmul_server.plugins.attention.presets import LossWeights

_SMOOTHING = 0.1


class Network(nn.Module):
    """The base of both attention models."""

    def forward(
        self,
        ids: Tensor | None = None,
        privacy: Tensor | None = None,
        pixels: Tensor | None = None,
        patch_privacy: Tensor | None = None,
    ) -> Tensor:
        """The logits. The arguments are spelled out because torch.export goes by their names."""
        given = {"ids": ids, "privacy": privacy, "pixels": pixels, "patch_privacy": patch_privacy}
        return self.logits({name: x for name, x in given.items() if x is not None})

    def logits(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def losses(self, batch: Batch, targets: Tensor, weights: LossWeights) -> Tensor:
        """One for each sample, drawing on no other sample: DP-SGD clips them one by one."""
        raise NotImplementedError


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="none", label_smoothing=_SMOOTHING)
