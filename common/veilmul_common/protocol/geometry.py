"""The shape of one convolution. A one-dimensional one has a height of 1.

A sample is channels × height × width. The kernel is stored as a matrix with one row for each output
channel, ordered by tap and then by the channels of that row's group.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from veilmul_common.arrays import Array

Pair = tuple[int, int]


@dataclass(frozen=True)
class Geometry:
    """The sizes of one convolution over samples of one size."""

    in_channels: int
    out_channels: int
    groups: int
    size: Pair
    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair

    @property
    def padded_size(self) -> Pair:
        return self.size[0] + 2 * self.padding[0], self.size[1] + 2 * self.padding[1]

    @property
    def out_size(self) -> Pair:
        height, width = (
            (padded - dilation * (kernel - 1) - 1) // stride + 1
            for padded, kernel, stride, dilation in zip(
                self.padded_size, self.kernel, self.stride, self.dilation, strict=True
            )
        )
        return height, width

    @property
    def inputs(self) -> int:
        return self.in_channels * self.size[0] * self.size[1]

    @property
    def outputs(self) -> int:
        return self.out_channels * self.out_size[0] * self.out_size[1]

    @property
    def patch(self) -> int:
        """How many inputs one output reads."""
        return self.kernel[0] * self.kernel[1] * self.in_channels // self.groups

    @property
    def tap_offsets(self) -> Array:
        """Where each tap is in a padded channel, counted from the patch's corner."""
        down, across = (np.arange(k) * d for k, d in zip(self.kernel, self.dilation, strict=True))
        return (down[:, None] * self.padded_size[1] + across).ravel()

    @property
    def corner_offsets(self) -> Array:
        """Where each output's patch begins in a padded channel."""
        down, across = (np.arange(n) * s for n, s in zip(self.out_size, self.stride, strict=True))
        return (down[:, None] * self.padded_size[1] + across).ravel()

    def taps(self, maps: Array) -> Iterator[Array]:
        """For maps of shape (..., *size), what each tap sees, of shape (..., *out_size)."""
        (top, left), (height, width) = self.padding, self.out_size
        padded = np.zeros((*maps.shape[:-2], *self.padded_size), maps.dtype)
        padded[..., top : top + self.size[0], left : left + self.size[1]] = maps
        for offset in self.tap_offsets:
            down, across = divmod(offset, self.padded_size[1])
            strided = padded[..., down :: self.stride[0], across :: self.stride[1]]
            yield strided[..., :height, :width]
