"""Exact products mod 2^word."""

from typing import Protocol

import torch

from veilmul_common.arrays import Bytes
from veilmul_common.protocol.geometry import Geometry
from veilmul_server.errors import Unavailable

OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)


class OperandLost(Unavailable):
    """The failure of an engine that has lost part of an operand, which must be loaded again."""


class Operand(Protocol):
    """A matrix in the form, and the place, that an engine multiplies from."""

    @property
    def nbytes(self) -> int: ...


class Engine(Protocol):
    """A device that computes exact products.

    Integers come and go as arrays of shape (rows, columns, little-endian bytes).
    """

    @property
    def device_name(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def memory(self) -> int:
        """The bytes that operands can live in."""

    def load(self, matrix: Bytes) -> Operand: ...

    def multiply(self, operand: Operand, values: Bytes, reply_bytes: int) -> Bytes:
        """The top `reply_bytes` of each word of `values @ matrix.T`, in words as wide as theirs.

        Words of 11 bytes go with a matrix of such values, and no others do.
        """

    def convolve(
        self, operand: Operand, values: Bytes, geometry: Geometry, reply_bytes: int
    ) -> Bytes:
        """As `multiply`, where a row is one sample and the matrix is a kernel."""
