"""The sizes of a product, which are all that a server learns of it at level 3."""

from dataclasses import dataclass, replace
from typing import Self

from veilmul_common.protocol.geometry import Geometry
from veilmul_common.protocol.params import RING_DEGREE, Params
from veilmul_common.sizes import round_up


@dataclass(frozen=True)
class ProductShape:
    """The sizes of a matrix's product with one row.

    A convolution kernel has its matrix's sizes until it is put `at` a geometry. From then on, a
    row is one whole sample.
    """

    outputs: int
    inputs: int
    hidden: bool = False
    is_kernel: bool = False
    geometry: Geometry | None = None

    def at(self, geometry: Geometry) -> Self:
        return replace(self, outputs=geometry.outputs, inputs=geometry.inputs, geometry=geometry)

    @property
    def reply_words(self) -> int:
        """The words in a row's reply. A hidden matrix's ciphertext has N more rows than it has."""
        return self.outputs + RING_DEGREE if self.hidden else self.outputs

    @property
    def weights(self) -> int:
        if self.geometry:
            return self.geometry.out_channels * self.geometry.patch
        return self.outputs * self.inputs

    @property
    def multiplications(self) -> int:
        """Those of one row's plain product."""
        return self.outputs * (self.geometry.patch if self.geometry else self.inputs)

    def upload_bytes(self, params: Params) -> int:
        """The N rows that a ciphertext adds travel as seeds, and so count for nothing."""
        return self.weights * params.matrix_bytes


def rows_to_send(level: int, rows: int, batch: int = 0) -> int:
    """The rows of a call, with the filler rows that hide their exact number at level 3.

    `batch` is that of the model which the call belongs to. Rounded one by one, its layers' counts
    would together give it away, so every layer sends as much as for the rounded batch.
    """
    if level < 3 or not rows:
        return rows
    if batch and rows % batch == 0:
        rows = bucket(batch) * (rows // batch)
    return bucket(rows)


def bucket(rows: int) -> int:
    """Level 3's row count: a power of two from 4 to 256, then four steps to each doubling."""
    bits = (max(rows, 4) - 1).bit_length()
    return round_up(rows, 1 << (bits if rows <= 256 else bits - 3))
