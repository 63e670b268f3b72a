"""Expanding a key into uniform bytes with AES-256-CTR, the counter starting at zero."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from veilmul_common.arrays import Array, Bytes, Words

KEY_BYTES = 32

_BLOCK_BYTES = 16
_BYTES_BETWEEN_ROWS = 1 << 36
_ZEROS = memoryview(bytes(1 << 18))


class Keystream:
    """The stream of uniform bytes that a key expands to."""

    def __init__(self, key: bytes, *, through_gcm: bool = False) -> None:
        """`through_gcm` gives the same stream from its third block on, and cannot seek.

        OpenSSL's GCM has wider instructions than its CTR, and is twice as fast even with its tag.
        """
        mode = modes.GCM(bytes(12)) if through_gcm else modes.CTR(bytes(16))
        self._cipher: CipherContext = Cipher(algorithms.AES256(key), mode).encryptor()

    def seek(self, byte: int) -> None:
        """Go on from that byte of the stream."""
        block, into_block = divmod(byte, _BLOCK_BYTES)
        self._cipher.reset_nonce(block.to_bytes(_BLOCK_BYTES, "big"))
        if into_block:
            self._cipher.update(_ZEROS[:into_block])

    def fill(self, array: Array) -> None:
        """Overwrite a C-contiguous array with the stream's next bytes."""
        target = array.data.cast("B")
        for start in range(0, len(target), len(_ZEROS)):
            piece = target[start : start + len(_ZEROS)]
            self._cipher.update_into(_ZEROS[: len(piece)], piece)

    def words(self, rows: int, columns: int) -> Words:
        words = np.empty((rows, columns), np.uint64)
        self.fill(words)
        return words

    def rows(self, rows: int, row_bytes: int) -> Bytes:
        raw = np.empty((rows, row_bytes), np.uint8)
        self.fill(raw)
        return raw


def seeded_rows(seed: bytes, rows: range, places: range) -> Bytes:
    """Those bytes of those rows of the table that a seed stands for.

    Each row starts at its own place in the stream, so a narrow table is part of a wider one.
    """
    stream, raw = Keystream(seed), np.empty((len(rows), len(places)), np.uint8)
    for row, target in zip(rows, raw, strict=True):
        stream.seek(row * _BYTES_BETWEEN_ROWS + places.start)
        stream.fill(target)
    return raw
