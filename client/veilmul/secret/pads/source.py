"""What a source of pads is: its parameters, its costs and its set-up."""

import abc
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple, Protocol

from veilmul.secret.matrices import MatrixSecrets
from veilmul.secret.pads.stock import PadMaker
from veilmul.support.budget import MemoryBudget
from veilmul_common.arrays import Bytes
from veilmul_common.protocol.params import HIDDEN, VISIBLE, Params
from veilmul_common.protocol.shapes import ProductShape

PadKind = Literal["none", "lattice", "precomputed", "dealer"]

_BLOCK_VALUES = 1 << 21


class PadCosts(NamedTuple):
    """What the pads of one integer matrix add to the cost of its plain products."""

    hint_memory: int = 0
    shared_memory: int = 0  # once for all matrices of these parameters: the most that any asks for
    setup_bytes: int = 0  # on the wire
    row_bytes: int = 0  # on the wire, for each row
    row_fft_values: int = 0
    row_multiplications: int = 0  # exact ones, on the client


class BlockSizes(NamedTuple):
    """How many rows of pads are made at a time."""

    largest: int
    smallest: int = 1
    least_ahead: int = 1  # for calls that may never come
    most_ahead: int = 32
    powers_of_two: bool = False  # which makes a block's memory worth reusing
    wide: bool = False


class PadServers(Protocol):
    """What a source can ask of the servers that hold a matrix. The replies are unchecked."""

    def multiply_seeded(self, seed: bytes, rows: int, read: Callable[[range, Bytes], None]) -> None:
        """The full-width product with a public seed's rows. `read` gets each part's reply."""

    def deal(self, key: bytes, rows: int) -> Bytes:
        """The dealer's product with so many rows of the key's words."""


class PadSource(abc.ABC):
    """One way to make pads R together with their products W·R. A client has one of each."""

    name: ClassVar[PadKind]
    needs_dealer = False  # which then holds the matrix too, and is asked in the background
    needs_word_check = False  # for what it has a server multiply
    keeps_matrix = False

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget

    @staticmethod
    def params(*, hidden: bool) -> Params:
        return HIDDEN if hidden else VISIBLE

    def shared_memory(self, shape: ProductShape) -> int:
        """What it holds just now for all matrices that have the same parameters as this one."""
        return 0

    def supports(self, shape: ProductShape) -> bool:
        return True

    def suits(self, shape: ProductShape, *, memory_to_spare: bool) -> bool:
        """Whether "auto" should take it."""
        return True

    def blocks(self, shape: ProductShape) -> BlockSizes:
        return BlockSizes(rows_in_a_block(max(shape.outputs, shape.inputs)))

    @abc.abstractmethod
    def costs(self, shape: ProductShape) -> PadCosts: ...

    @abc.abstractmethod
    def set_up(
        self, shape: ProductShape, secrets: MatrixSecrets, servers: PadServers
    ) -> PadMaker | None:
        """Get ready to make one matrix's pads."""


class NoPads(PadSource):
    """The source at levels 0 and 1, where rows are sent as they are."""

    name = "none"

    def blocks(self, shape: ProductShape) -> BlockSizes:
        return BlockSizes(largest=0, smallest=0)

    def costs(self, shape: ProductShape) -> PadCosts:
        return PadCosts()

    def set_up(self, shape: ProductShape, secrets: MatrixSecrets, servers: PadServers) -> None:
        return None


def rows_in_a_block(row_values: int) -> int:
    return min(max(_BLOCK_VALUES // row_values, 1), 256)
