"""Expanding a key into uniform bytes with AES-256-CTR, the counter starting at zero."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from veilmul_common.jit import Array, Words

KEY_BYTES = 32

_ZEROS = memoryview(bytes(1 << 18))


class Keystream:
    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def seek(self, block: int) -> None:
        """Go on from the `block`-th 16 bytes of the stream."""
        self._cipher.reset_nonce(block.to_bytes(16, "big"))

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
