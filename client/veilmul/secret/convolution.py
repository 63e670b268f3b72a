"""The protocol's steps for a convolution, where one row is one whole sample."""

import numpy as np

from veilmul.secret.encoding import NO_UNITS, Codec, RowUnits
from veilmul.secret.freivalds import Check, require_equal
from veilmul.secret.masking import Mask
from veilmul.secret.matrices import MatrixSecrets
from veilmul.secret.pads.stock import Pads
from veilmul.secret.product import Ticket
from veilmul_common.arrays import Array, Bytes, Fixed, Floats, Integers, Words
from veilmul_common.protocol.decoding import decode_block
from veilmul_common.protocol.fixedpoint import Encoded
from veilmul_common.protocol.geometry import Geometry
from veilmul_common.protocol.params import INPUT_NORM
from veilmul_common.protocol.samples import encode_samples
from veilmul_common.protocol.wire import reply_rows
from veilmul_common.ring.convolutions import ChannelPair
from veilmul_common.ring.matrices import combine_rows


class SampleCodec(Codec):
    """A kernel's `Codec` for samples of one size. Each sample has one unit."""

    def __init__(self, kernel_codec: Codec, geometry: Geometry) -> None:
        # The kernel's factors repeat for each tap; groups have none of their own.
        factors = np.resize(kernel_codec.factors, geometry.in_channels)
        super().__init__(factors, kernel_codec.units, kernel_codec.rest_units)
        self._geometry = geometry

    def fixed(self, rows: Array, factors: Floats, *, keep_rest: bool) -> Encoded:
        return encode_samples(rows, factors, INPUT_NORM, self._geometry, keep_rest=keep_rest)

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
                self.units, self.rest_units, units, rest_units, target,
            )  # fmt: skip


class ConvolutionProduct:
    """A `Product` with a convolution kernel, which is never hidden.

    The check's r runs over output channels, so u is a kernel with two. Every position is checked.
    """

    def __init__(self, geometry: Geometry, mask: Mask, secrets: MatrixSecrets) -> None:
        self._geometry, self._mask = geometry, mask
        self._r, self._u = secrets.check.r, ChannelPair(secrets.check.u, geometry)

    def mask(self, x: Fixed, pads: Pads, request: Bytes) -> Ticket:
        self._mask.apply(x, pads, None, request)
        return Ticket(pads.outputs, self._u.convolve(x))

    def unmask(self, reply: Bytes, ticket: Ticket) -> Integers:
        geometry, samples = self._geometry, len(ticket.expected)
        z = reply_rows(reply, samples, geometry.outputs * self._mask.params.reply_bytes)
        y, _ = self._mask.remove(z, ticket.pads, None)
        require_equal(_over_channels(self._r, y), ticket.expected, "a product")
        return y


class SampleWordCheck:
    """A kernel's `Check` of words, for whole samples of them."""

    def __init__(self, check: Check, geometry: Geometry) -> None:
        pairs = np.s_[0:2], np.s_[1:3]  # the three vectors, two at a time
        self._pairs = [(check.r[pair], ChannelPair(check.u[pair], geometry)) for pair in pairs]

    def verify(self, sent: Words, reply: Words, word_bits: int, what: str) -> None:
        spare = np.uint64(64 - word_bits)
        for r, u in self._pairs:
            require_equal(_over_channels(r, reply) << spare, u.convolve(sent) << spare, what)


def _over_channels(r: Words, samples: Array) -> Words:
    maps = samples.reshape(len(samples), r.shape[1], -1)
    return np.array([combine_rows(r, sample) for sample in maps])
