"""The α key, and what is derived from it."""

import os
from pathlib import Path

from cryptography.hazmat.primitives import hashes, hmac
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from veilmul.secret.entropy import fresh_key
from veilmul.support.folders import config_folder
from veilmul_common.errors import InputError
from veilmul_common.files import creating_once
from veilmul_common.protocol.keystream import KEY_BYTES

_FILE_HEADER = "veilmul-key-1"


class Keys:
    """The keys for ids and stored files, and α. It is pads, not α, that keep data secret."""

    def __init__(self, key: bytes) -> None:
        if len(key) != KEY_BYTES:
            raise InputError(f"key= must be {KEY_BYTES} bytes or a key file, got {len(key)} bytes")
        self.alpha = int.from_bytes(_derive(key, "alpha")[:8], "little") | 1
        self._id_key = _derive(key, "ids")
        self.sealing_key = _derive(key, "sealing")

    @classmethod
    def load(cls, key: bytes | str | os.PathLike[str] | None) -> "Keys":
        if isinstance(key, bytes | bytearray):
            return cls(bytes(key))
        if not isinstance(key, str | os.PathLike | None):
            raise InputError(f"key= must be {KEY_BYTES} bytes or a path, got {type(key).__name__}")
        path = config_folder() / "key" if key is None else Path(key)
        try:
            if key is None and not path.exists():
                _create_key_file(path)
            return cls(_parse_key_file(path))
        except OSError as error:
            # A key passed as text by mistake must not end up in a log.
            place = path if key is None or path.exists() else "given as key="
            raise InputError(f"cannot use the key file {place}: {error.strerror}") from None

    def pseudonym(self, kind: str, name: str, address: str) -> bytes:
        """A hash of an id that differs between servers, so that they cannot join their logs."""
        digest = hmac.HMAC(self._id_key, hashes.SHA256())
        digest.update(f"{kind}\0{address}\0{name}".encode(errors="surrogatepass"))
        return digest.finalize()


def _derive(key: bytes, purpose: str) -> bytes:
    return HKDF(hashes.SHA256(), KEY_BYTES, None, f"veilmul 1 {purpose}".encode()).derive(key)


def _create_key_file(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with creating_once(path) as draft:
        draft.write_text(f"{_FILE_HEADER} {fresh_key().hex()}\n")


def _parse_key_file(path: Path) -> bytes:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        match file.read(1024).split():
            case [header, digits] if header == _FILE_HEADER and len(digits) == 2 * KEY_BYTES:
                if set(digits.lower()) <= set("0123456789abcdef"):
                    return bytes.fromhex(digits)
    raise InputError(
        f"{path} is not a key file: expected '{_FILE_HEADER}' and 64 hex digits. "
        "Restore it from a backup, or move it away to start with a new key."
    )
