"""Expanding a key into uniform bytes with AES-256-CTR, the counter starting at zero."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from veilmul_common.arrays import Array, Words

KEY_BYTES = 32

_ZEROS = memoryview(bytes(1 << 18))


class Keystream:
    """The stream of uniform bytes that a key expands to."""

    def __init__(self, key: bytes, *, through_gcm: bool = False) -> None:
        """`through_gcm` gives the same stream from its third block on, and cannot seek.

        OpenSSL's GCM has wider instructions than its CTR, and is twice as fast even with its tag.
        """
        mode = modes.GCM(bytes(12)) if through_gcm else modes.CTR(bytes(16))
        self._cipher: CipherContext = Cipher(algorithms.AES256(key), mode).encryptor()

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
