"""Remembering which root a model has at an address, as SSH remembers a host's key."""

import re

import numpy as np

from veilmul.secret.keys import config_folder
from veilmul.secret.sealing import Damaged, Unsealer, seal
from veilmul.session import Session
from veilmul_common.errors import InputError, IntegrityError, VeilmulError
from veilmul_common.merkle import ROOT_BYTES


class ModelChangedError(IntegrityError):
    """A model's root is not the pinned one. Nothing was run, so the client stays open."""


class Pin:
    def __init__(self, session: Session, name: str) -> None:
        self._keys, self._name, self._address = session.keys, name, session.link.endpoint.address
        self._purpose = f"pin of {name} at {self._address}"
        file_name = self._keys.pseudonym("pin", name, self._address).hex()
        # An embedded server's port means nothing the next time.
        self._path = None if session.embedded else config_folder() / "pins" / file_name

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
