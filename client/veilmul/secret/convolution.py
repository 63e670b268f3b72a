"""The protocol's steps for a convolution, where one row is one whole sample."""

import numpy as np

from veilmul.secret.encoding import NO_UNITS, Codec, RowUnits
from veilmul.secret.freivalds import require_equal
from veilmul.secret.masking import Mask
from veilmul.secret.matrices import MatrixSecrets
from veilmul.secret.pads.stock import Pads
from veilmul.secret.product import Ticket
from veilmul_common.arrays import Array, Bytes, Fixed, Floats, Integers
from veilmul_common.protocol.decoding import decode_block
from veilmul_common.protocol.fixedpoint import Encoded
from veilmul_common.protocol.geometry import Geometry
from veilmul_common.protocol.samples import encode_samples
from veilmul_common.protocol.wire import reply_rows
from veilmul_common.ring.convolutions import ChannelPair
from veilmul_common.ring.matrices import combine_rows


class SampleCodec(Codec):
    """A kernel's `Codec` for samples of one size. Each sample has one unit."""

    def __init__(self, kernel_codec: Codec, geometry: Geometry) -> None:
        # The kernel's factors repeat for each tap; groups have none of their own.
        factors = np.resize(kernel_codec.factors, geometry.in_channels)
        units, rest_units = kernel_codec.units, kernel_codec.rest_units
        super().__init__(kernel_codec.params, factors, units, rest_units, hidden=False)
        self._geometry = geometry

    def fixed(self, rows: Array, factors: Floats, *, keep_rest: bool) -> Encoded:
        norm = self.params.input_norm
        return encode_samples(rows, factors, norm, self._geometry, keep_rest=keep_rest)

    def decode(self, products: list[Integers], rows: RowUnits, out: Array) -> None:
        # Each sample is decoded as a block with a row for each channel, so the roles swap.
        main, of_sample_rest, of_kernel_rest = (
            block.reshape(len(block), len(self.units), -1) for block in self.split(products, rows)
        )
        positions = main.shape[2]
        for n, target in enumerate(out.reshape(len(out), len(self.units), positions)):
            units = np.full(positions, rows.main[n])
            rest_units = np.full(positions, rows.rest[n]) if self.high else NO_UNITS
            decode_block(
                main[n], of_kernel_rest[n], of_sample_rest[n],
                self.units, self.rest_units, units, rest_units, 0.0, target,
            )  # fmt: skip


class ConvolutionProduct:
    """A `Product` with a convolution kernel, which is never hidden.

    The check's r runs over output channels, so u is a kernel with two. Every position is checked.
    """

    def __init__(self, geometry: Geometry, mask: Mask, secrets: MatrixSecrets) -> None:
        self._geometry, self._mask = geometry, mask
        self._r, self._u = secrets.check.r, ChannelPair(secrets.check.u, geometry)

    def mask(self, x: Fixed, pads: Pads, request: Bytes) -> Ticket:
        self._mask.apply(x, pads.inputs, None, request)
        return Ticket(pads.outputs, self._u.convolve(x))

    def unmask(self, reply: Bytes, ticket: Ticket) -> Integers:
        geometry, samples = self._geometry, len(ticket.expected)
        z = reply_rows(reply, samples, geometry.outputs * self._mask.params.reply_bytes)
        y, _ = self._mask.remove(z, ticket.pads, None)
        maps = y.reshape(samples, geometry.out_channels, -1)
        found = np.array([combine_rows(self._r, sample) for sample in maps])
        require_equal(found, ticket.expected, "a product")
        return y
