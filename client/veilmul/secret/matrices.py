"""The secrets that belong to one integer matrix on a server."""

from collections.abc import Iterator, Sequence

from veilmul.secret.freivalds import Check
from veilmul.secret.hiding import HidingKey
from veilmul_common.arrays import Array, Fixed


class MatrixSecrets:
    """A matrix's check vectors, and the key that hides it. `absorb` each row once before use."""

    def __init__(
        self, outputs: int, inputs: int, groups: int, *, hidden: bool, for_hints: bool
    ) -> None:
        self._groups = groups
        self.check = Check(outputs, inputs * groups)
        self.hint_check = Check(outputs, inputs * groups, of_words=True) if for_hints else None
        self.hiding = HidingKey(outputs, inputs) if hidden else None
        self.integers: Fixed | None = None
        """The matrix itself, where the pad source keeps it."""

    def absorb(self, rows: Fixed, first_row: int = 0) -> None:
        for check in filter(None, (self.check, self.hint_check)):
            check.absorb_rows(rows, first_row, self._groups)


def check_vectors(matrices: Sequence[MatrixSecrets]) -> Iterator[Array]:
    """The arrays that a sealed cache stores, or fills in, in the order of its format."""
    checks = [each.check for each in matrices]
    checks += [each.hint_check for each in matrices if each.hint_check]
    for check in checks:
        yield from (check.r, check.u)
