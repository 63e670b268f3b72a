"""Every number of the protocol, in one place. docs/protocol.md explains them."""

from dataclasses import dataclass

PROTOCOL_VERSION = 2

RING_DEGREE = 4096
NOISE_BITS = 21  # centred binomial: 21 bits minus 21 bits
NOISE_DEVIATION = (NOISE_BITS / 2) ** 0.5

# The norms of encoded rows: 2^17.7, written out so that no libm decides a bit, and 2^19. They are
# the same in every mode, which gives a product the same bits in all of them.
MATRIX_NORM = 212_927.0
INPUT_NORM = 524_288.0

WIDE_BYTES = 11  # the one size of word that does not fit in 64 bits

# Beyond this width, rounding could use up the slack between the norms' product and 2^37.
MAX_FEATURES = 1 << 20
MAX_MAGNITUDE = 1e280  # leaves float64 room for the scales
MAX_PAYLOAD_BYTES = 64 << 20
VISIBLE_VALUE_BYTES = 3  # no entry of a row exceeds the row's norm


@dataclass(frozen=True)
class Params:
    """The layout of a word for one way of running a product.

    Guard bits lie below the plaintext. They take up noise, and are then rounded away.
    """

    word_bits: int
    input_guard_bits: int  # g
    matrix_guard_bits: int  # h, which only a hidden matrix has
    reply_bytes: int

    @property
    def plain_bits(self) -> int:
        return self.word_bits - self.input_guard_bits - self.matrix_guard_bits

    @property
    def word_bytes(self) -> int:
        return self.word_bits // 8

    @property
    def is_wide(self) -> bool:
        return self.word_bytes == WIDE_BYTES

    @property
    def matrix_bytes(self) -> int:
        """Those of each entry that the server stores."""
        return self.word_bytes if self.matrix_guard_bits else VISIBLE_VALUE_BYTES


VISIBLE = Params(40, 0, 0, reply_bytes=5)
VISIBLE_LATTICE = Params(64, 26, 0, reply_bytes=5)
HIDDEN = Params(64, 0, 26, reply_bytes=8)
HIDDEN_LATTICE = Params(88, 24, 26, reply_bytes=11)
