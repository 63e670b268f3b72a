"""Remembering which root a model has at an address, as SSH remembers a host's key."""

import re

import numpy as np

from veilmul.secret.keys import Keys
from veilmul.secret.sealing import Damaged, Unsealer, seal
from veilmul.support.folders import config_folder
from veilmul_common.errors import InputError, IntegrityError, VeilmulError
from veilmul_common.merkle import ROOT_BYTES


class ModelChangedError(IntegrityError):
    """The error for a root that is not the pinned one. The client stays open."""


class Pin:
    """The remembered root of one model at one address. It is stored only if `lasting`."""

    def __init__(self, keys: Keys, name: str, address: str, *, lasting: bool) -> None:
        self._keys, self._name, self._address = keys, name, address
        self._purpose = f"pin of {name} at {address}"
        file_name = keys.pseudonym("pin", name, address).hex()
        self._path = config_folder() / "pins" / file_name if lasting else None

    def require(self, offered: str, wanted: str | None) -> None:
        """Refuse the root that the server offers, unless it is the wanted or pinned one."""
        if wanted is not None and not re.fullmatch(r"\s*[0-9a-fA-F]{64}\s*", str(wanted)):
            raise InputError(f"root= must be 64 hex digits, got {wanted!r}")
        expected = wanted.strip().lower() if wanted else self._read()
        if expected not in (None, offered):
            raise ModelChangedError(
                f"{self._name!r} at {self._address} has the root {offered}, not {expected}. If its "
                f"publisher confirms that root, accept it with client.model({self._name!r}, "
                "root=...)."
            )

    def keep(self, root: str) -> None:
        try:
            if self._path and not self._holds(root):
                seal(
                    self._path,
                    self._keys,
                    self._purpose,
                    [np.frombuffer(bytes.fromhex(root), "u1")],
                )
        except OSError as error:
            raise VeilmulError(f"cannot store the pin in {self._path}: {error.strerror}") from None

    def _holds(self, root: str) -> bool:
        try:
            return self._read() == root
        except ModelChangedError:
            return False

    def _read(self) -> str | None:
        if self._path is None or not self._path.exists():
            return None
        root = np.empty(ROOT_BYTES, np.uint8)
        try:
            with self._path.open("rb") as file:
                Unsealer(file, self._keys, self._purpose).fill(root)
        except (Damaged, OSError):
            # Unlike a cache it is not rebuilt: that would trust whatever the server offers now.
            raise ModelChangedError(
                f"the pin in {self._path} is damaged. Get the root from the model's publisher, and "
                f"pin it again with client.model({self._name!r}, root=...)."
            ) from None
        return root.tobytes().hex()
