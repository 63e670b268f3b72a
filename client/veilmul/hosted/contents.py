"""What a client keeps of a hosted model, and getting it by streaming the model past its root."""

from collections.abc import Callable, Iterator

import numpy as np

from veilmul.hosted.pieces import Pieces
from veilmul.secret.matrices import MatrixSecrets, check_vectors
from veilmul.support.progress import progress
from veilmul_common.arrays import Array, Bytes, Fixed, Floats
from veilmul_common.models import manifest as manifests
from veilmul_common.models.manifest import MatrixShape, require
from veilmul_common.protocol import words
from veilmul_common.protocol.fixedpoint import longest_square
from veilmul_common.protocol.params import MATRIX_NORM, MAX_MAGNITUDE, VISIBLE, VISIBLE_VALUE_BYTES


class Contents:
    """All of a model but its matrices, and the check vectors that stand in for those.

    It is allocated from a manifest within the limits, then filled from the server or the cache.
    """

    def __init__(self, manifest_bytes: bytes, memory: int) -> None:
        self.manifest_bytes = manifest_bytes
        self.manifest = manifests.read_manifest(manifest_bytes, memory)
        self.shapes = [MatrixShape.of(matrix) for matrix in self.manifest.matrices]
        self.pieces = manifests.blobs(self.manifest)
        self.blobs: dict[str, Bytes] = {
            name: np.empty(pieces[-1].stop if pieces else 0, np.uint8)
            for name, pieces in self.pieces.items()
            if not name.startswith("matrix")
        }
        # With the checks of words too, since a later start may choose other pads.
        self.secrets = [
            MatrixSecrets(s.outputs, s.inputs, s.groups, VISIBLE, for_pads=True)
            for s in self.shapes
        ]

    def arrays(self) -> Iterator[Array]:
        """All that the cache stores."""
        yield from self.blobs.values()
        yield from check_vectors(self.secrets)

    def scales(self, index: int) -> tuple[Floats, Floats]:
        """Row units and column factors."""
        scales = self.blobs[f"scales.{index}"].view(np.float64)
        return scales[: self.shapes[index].outputs], scales[self.shapes[index].outputs :]

    def download(self, source: Pieces, keep: set[int]) -> dict[int, Fixed]:
        """Fill everything in one pass. Of the matrices, only those in `keep` are kept."""
        every = [piece for pieces in self.pieces.values() for piece in pieces]
        stream, kept = source.stream(every), {}
        with progress("Checking the model", sum(p.stop - p.start for p in every)) as advance:

            def next_piece() -> Bytes:
                advance((values := next(stream)).size)
                return values

            for name, pieces in self.pieces.items():
                if name in self.blobs:
                    for piece in pieces:
                        self.blobs[name][piece.start : piece.stop] = next_piece()
                    continue
                index = int(name.partition(".")[2])
                _require_sane_scales(*self.scales(index))
                blocks = []
                for first_row, rows in self._rows(index, next_piece):
                    self.secrets[index].absorb(rows, first_row)
                    if index in keep:
                        blocks.append(rows)
                if blocks:
                    kept[index] = np.concatenate(blocks)
        return kept

    def download_blob(self, source: Pieces, name: str) -> None:
        for piece, values in zip(self.pieces[name], source.stream(self.pieces[name]), strict=True):
            self.blobs[name][piece.start : piece.stop] = values

    def download_matrix(self, source: Pieces, index: int) -> Fixed:
        stream = source.stream(self.pieces[f"matrix.{index}"])
        return np.concatenate([rows for _, rows in self._rows(index, lambda: next(stream))])

    def _rows(self, index: int, next_piece: Callable[[], Bytes]) -> Iterator[tuple[int, Fixed]]:
        inputs = self.shapes[index].inputs
        row_bytes, longest = VISIBLE_VALUE_BYTES * inputs, MATRIX_NORM + inputs**0.5 / 2 + 1
        for piece in self.pieces[f"matrix.{index}"]:
            raw = next_piece()
            rows = words.unpack_signed(raw, VISIBLE_VALUE_BYTES, raw.size // row_bytes)
            # A longer row overflows for some inputs, and the failed check would tell which.
            require(longest_square(rows) <= longest**2, f"{piece.key} has an oversized weight")
            yield piece.start // row_bytes, rows


def _require_sane_scales(units: Floats, factors: Floats) -> None:
    require(((units >= 0) & (units <= MAX_MAGNITUDE)).all(), "a row's scale is out of range")
    powers = (factors <= 1) & (factors >= 2.0**-500) & (np.frexp(factors)[0] == 0.5)
    require((powers | (factors == 0)).all(), "a column's scale is out of range")
