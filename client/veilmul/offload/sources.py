"""The original weights, which gradients, merged layers and checkpoints need later."""

import zlib

import torch
from torch import Tensor

from veilmul_common.errors import InputError
from veilmul_common.models.sites import Site


class Source:
    """An original weight. It shares the original's memory, and so must notice any change."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self._checksum = _checksum(site.weight)

    def weight(self) -> Tensor:
        if _checksum(self.site.weight) != self._checksum:
            raise InputError(
                f"the original's {self.site.name!r} has changed since it was offloaded, and is "
                "needed now. Offload the model again."
            )
        return self.site.weight.detach()

    def matrix(self) -> Tensor:
        self.weight()
        return self.site.matrix


def _checksum(weight: Tensor) -> int:
    return zlib.crc32(weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
