"""Files sealed with AES-256-GCM under the α key: pins, and what is kept of hosted models.

A file is a header, a 32-byte salt, then chunks numbered from 0, each with its tag. Its key comes
from the salt and the file's purpose, so one file cannot stand in for another. Readers know how many
bytes they expect, which makes a file that was cut short a damaged one.
"""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from veilmul.secret.entropy import fresh_key
from veilmul.secret.keys import Keys
from veilmul_common.arrays import Array
from veilmul_common.files import replacing
from veilmul_common.protocol.keystream import KEY_BYTES

_HEADER = b"veilmul-sealed-1\n"
_CHUNK_BYTES = 1 << 22
_TAG_BYTES = 16


class Damaged(Exception):
    """The error for a file that this key did not seal for this purpose."""


def seal(path: Path, keys: Keys, purpose: str, arrays: Iterable[Array]) -> None:
    """Write contiguous arrays, one after another. The file appears whole or not at all."""
    salt = fresh_key()
    cipher, nonces = _cipher(keys, salt, purpose), _nonces()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path, private=True) as draft, draft.open("wb") as file:
        file.write(_HEADER + salt)
        for array in arrays:
            for chunk in _chunks(array):
                file.write(cipher.encrypt(next(nonces), chunk, _HEADER))


class Unsealer:
    """A reader of the arrays in one sealed file."""

    def __init__(self, file: BinaryIO, keys: Keys, purpose: str) -> None:
        if file.read(len(_HEADER)) != _HEADER:
            raise Damaged
        self._file = file
        self._cipher, self._nonces = _cipher(keys, file.read(KEY_BYTES), purpose), _nonces()

    def fill(self, array: Array) -> None:
        """Read the next array, which must be as large as the one that was written."""
        for chunk in _chunks(array):
            sealed = self._file.read(len(chunk) + _TAG_BYTES)
            try:
                chunk[:] = self._cipher.decrypt(next(self._nonces), sealed, _HEADER)
            except (InvalidTag, ValueError):
                raise Damaged from None


def _cipher(keys: Keys, salt: bytes, purpose: str) -> AESGCM:
    return AESGCM(HKDF(hashes.SHA256(), KEY_BYTES, salt, purpose.encode()).derive(keys.sealing_key))


def _nonces() -> Iterator[bytes]:
    return (number.to_bytes(12) for number in itertools.count())


def _chunks(array: Array) -> Iterator[memoryview]:
    raw = array.reshape(-1).view("u1").data
    return (raw[start : start + _CHUNK_BYTES] for start in range(0, len(raw), _CHUNK_BYTES))
