"""The one place that answers what a matrix costs in bytes, memory and time."""

from dataclasses import dataclass

from veilmul.core.pool import reserved_bytes
from veilmul.core.scheme import Scheme


@dataclass(frozen=True)
class Speeds:
    """The seconds that one unit of each kind of work takes, as measured on a link and its ends."""

    round_trip: float
    wire_byte: float  # with masking and checking
    stored_byte: float  # for the server to read the matrix once
    limb_product: float
    fft_value: float
    exact_multiplication: float  # on the client
    local_weight: float  # for the client to read a float32 matrix once
    local_multiplication: float

    def local_seconds(self, rows: int, weights: int) -> float:
        """A float32 product on the client."""
        return weights * max(self.local_weight, rows * self.local_multiplication)


class Costs:
    """What a scheme costs. Counts of rows include filler rows, and bytes go in both directions."""

    def __init__(self, scheme: Scheme) -> None:
        self._shape, self._source, self._params = scheme.shape, scheme.pads, scheme.params
        self._pads = scheme.pads.costs(scheme.shape)
        # High precision has two integer matrices, and three integer products for each row.
        self._matrices, self._products = (2, 3) if scheme.high else (1, 1)

    @property
    def request_bytes(self) -> int:
        """For one row of one integer product."""
        return self._shape.inputs * self._params.word_bytes

    @property
    def reply_bytes(self) -> int:
        """For one row of one integer product."""
        return self._shape.reply_words * self._params.reply_bytes

    @property
    def setup_bytes(self) -> int:
        """The upload, and what the pads need beyond it."""
        return self._matrices * (self._shape.upload_bytes(self._params) + self._pads.setup_bytes)

    def call_bytes(self, rows: int) -> int:
        """With a dealer's."""
        row_bytes = self.request_bytes + self.reply_bytes + self._pads.row_bytes
        return rows * self._products * row_bytes

    @property
    def own_memory(self) -> int:
        """What it takes of `memory=` for as long as it is open: hints and the least pads."""
        least_pads = reserved_bytes(self._shape, self._source.blocks(self._shape))
        return self._matrices * (self._pads.hint_memory + least_pads)

    @property
    def shared_memory(self) -> int:
        """What its pad source must hold of `memory=`, which also serves other matrices."""
        return self._pads.shared_memory

    @property
    def kept_memory(self) -> int:
        """The weights that stay on the client. They do not count against `memory=`."""
        if not self._source.keeps_matrix:
            return 0
        weight_bytes = 5 if self._shape.hidden else 4  # an int32, and a byte of noise
        return self._matrices * self._shape.weights * weight_bytes

    @property
    def limb_products(self) -> int:
        """The server's int8 products for one multiplication: those that land within the word."""
        return sum(self._params.word_bytes - place for place in range(self._matrix_limbs))

    @property
    def _matrix_limbs(self) -> int:
        return self._params.word_bytes if self._shape.hidden else 2

    def call_seconds(self, rows: int, speeds: Speeds) -> float:
        """One call, with the making of its pads."""
        pads = (
            self._pads.row_fft_values * speeds.fft_value
            + self._pads.row_multiplications * speeds.exact_multiplication
        )
        client = rows * self._products * pads + self.call_bytes(rows) * speeds.wire_byte
        return speeds.round_trip + client + self._server_seconds(rows, speeds)

    def _server_seconds(self, rows: int, speeds: Speeds) -> float:
        """Reading the matrix or multiplying by it, whichever takes longer."""
        shape = self._shape
        reading = self._matrices * shape.weights * self._matrix_limbs * speeds.stored_byte
        limb_products = shape.multiplications * self.limb_products
        multiplying = rows * self._products * limb_products * speeds.limb_product
        return max(reading, multiplying) * shape.reply_words / shape.outputs
