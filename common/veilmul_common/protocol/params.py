"""Every number of the protocol, in one place. docs/protocol.md explains them."""

from dataclasses import dataclass

PROTOCOL_VERSION = 1

RING_DEGREE = 4096
NOISE_BITS = 21  # centred binomial: 21 bits minus 21 bits
NOISE_DEVIATION = (NOISE_BITS / 2) ** 0.5

# Beyond this width, rounding and noise could use up the slack between the norms and 2^plain_bits.
MAX_FEATURES = 1 << 20
MAX_MAGNITUDE = 1e280  # leaves float64 room for the scales
MAX_PAYLOAD_BYTES = 64 << 20
VISIBLE_VALUE_BYTES = 3  # no entry of a row exceeds the row's norm
HIDDEN_VALUE_BYTES = 8


@dataclass(frozen=True)
class Params:
    """Word sizes and norms for one way of running a product."""

    word_bits: int
    guard_bits: int
    reply_bytes: int
    matrix_norm: float
    input_norm: float

    @property
    def plain_bits(self) -> int:
        return self.word_bits - self.guard_bits

    @property
    def word_bytes(self) -> int:
        return self.word_bits // 8


# The norms are 2^17.7 and 2^21.2, or 2^19.7 and 2^17.2, written out so that no libm decides a bit.
VISIBLE = Params(40, 0, reply_bytes=5, matrix_norm=212_927.0, input_norm=2_408_995.0)
VISIBLE_LATTICE = Params(64, 24, reply_bytes=6, matrix_norm=212_927.0, input_norm=2_408_995.0)
HIDDEN = Params(64, 26, reply_bytes=8, matrix_norm=851_708.0, input_norm=150_562.0)
