"""The secrets that belong to one integer matrix on a server."""

import hashlib
from collections.abc import Iterator, Sequence

from veilmul.secret import entropy
from veilmul.secret.freivalds import Check
from veilmul.secret.hiding import HidingKey
from veilmul_common.arrays import Array, Fixed, Noise
from veilmul_common.protocol.params import Params
from veilmul_common.protocol.wire import CHUNK_BYTES, MatrixBlock


class MatrixSecrets:
    """A matrix's check vectors, and the key that hides it.

    Before use, either `upload` the matrix or `absorb` each of its rows once.
    """

    def __init__(
        self, outputs: int, inputs: int, groups: int, params: Params, *, for_pads: bool
    ) -> None:
        """`for_pads` adds what checks hints and a dealer's replies, which are whole words."""
        self._groups, self._params = groups, params
        self.check = Check(outputs, inputs * groups)
        self.word_check: Check | None = None
        self.hiding: HidingKey | None = None
        if params.matrix_guard_bits:
            self.hiding = HidingKey(outputs, inputs, params, for_pads=for_pads)
        elif for_pads:
            self.word_check = Check(outputs, inputs * groups, of_words=True)
        # Only where the pad source keeps the matrix: W, and a hidden one's E.
        self.integers: Fixed | None = None
        self.noise: Noise | None = None

    def absorb(self, rows: Fixed, first_row: int = 0) -> None:
        for check in filter(None, (self.check, self.word_check)):
            check.absorb_rows(rows, first_row, self._groups)

    def upload(self, w: Fixed, *, keep: bool) -> Iterator[MatrixBlock]:
        """What the server is to store. Call it once: the same S twice would give W away."""
        self.absorb(w)
        noise = entropy.noise(w.size).reshape(w.shape) if self.hiding else None
        if keep:
            self.integers, self.noise = w, noise
        if self.hiding and noise is not None:
            return self.hiding.encrypt(w, noise)
        width = self._params.matrix_bytes
        step = max(1, CHUNK_BYTES // (width * w.shape[1]))
        return (MatrixBlock.of(w[start : start + step], width) for start in range(0, len(w), step))


def check_vectors(matrices: Sequence[MatrixSecrets]) -> Iterator[Array]:
    """The arrays that a sealed cache stores, or fills in, in the order of its format."""
    checks = [each.check for each in matrices]
    checks += [each.word_check for each in matrices if each.word_check]
    for check in checks:
        yield from (check.r, check.u)


def fingerprint(matrices: Sequence[MatrixSecrets]) -> str:
    """A name for these very check vectors, which tells nothing of them."""
    digest = hashlib.sha256(b"veilmul check vectors")
    for each in matrices[:1]:  # they are all drawn, stored and discarded together
        digest.update(each.check.r.data)
    return digest.hexdigest()
