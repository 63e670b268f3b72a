"""Cutting samples into the patches that a convolution's outputs read, on the device."""

import torch
from torch import Tensor

from veilmul_common.protocol.geometry import Geometry

_BLOCK_BYTES = 16 << 20


class Patches:
    """The patches of some samples, each as one row of a product.

    Made a block at a time, since all of them take as many times the room as there are taps.
    """

    def __init__(self, values: Tensor, geometry: Geometry) -> None:
        samples, _, width = values.shape
        (top, left), (height, across) = geometry.padding, geometry.size
        maps = values.view(samples, geometry.groups, -1, height, across, width)
        # With channels last, a tap's part of a patch is one run of memory.
        padded = values.new_zeros(
            geometry.groups, width, samples, *geometry.padded_size, maps.shape[2]
        )
        padded[:, :, :, top : top + height, left : left + across] = maps.permute(1, 5, 0, 3, 4, 2)
        self._pixels = padded.flatten(2, 4)
        starts = torch.arange(samples, device=values.device) * (self._pixels.shape[2] // samples)
        corners = torch.from_numpy(geometry.corner_offsets).to(values.device)
        self._corners = (starts[:, None] + corners).flatten()
        self._taps = torch.from_numpy(geometry.tap_offsets).to(values.device)
        self.count = len(self._corners)
        step = max(1, _BLOCK_BYTES // (width * max(geometry.patch, geometry.out_channels)))
        self.blocks = [slice(start, start + step) for start in range(0, self.count, step)]

    def read(self, group: int, block: slice) -> Tensor:
        """Of shape (patches, values, bytes)."""
        places = self._corners[block, None] + self._taps
        planes = self._pixels[group].index_select(1, places.flatten())
        return planes.view(len(planes), len(places), -1).permute(1, 2, 0)
