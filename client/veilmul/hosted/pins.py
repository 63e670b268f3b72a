"""Deciding whether to run the model that a server offers, by its root."""

import contextlib
import hashlib
import re
from pathlib import Path

import numpy as np

from veilmul.secret.keys import Keys
from veilmul.secret.sealing import Damaged, Unsealer, seal
from veilmul.support.folders import config_folder
from veilmul_common.errors import InputError, IntegrityError, VeilmulError
from veilmul_common.merkle import ROOT_BYTES


class ModelChangedError(IntegrityError):
    """The error for a root that is not the pinned one. The client stays open."""


class Trust:
    """What is known of the right root for one model at one address.

    A pin holds a root that the user named. Levels 0 and 1 hide no inputs, so without a pin they
    take the first root that they see, and remember it apart: it never counts at levels 2 and 3.
    """

    def __init__(self, keys: Keys, name: str, address: str, level: int) -> None:
        self._name, self._address, self._hides_inputs = name, address, level >= 2
        self._pin = _StoredRoot(keys, "pin", name, address)
        self._sighting = _StoredRoot(keys, "sighting", name, address)
        # Those files' names depend on the key. This one's does not, so a new key is noticed.
        unkeyed = hashlib.sha256(f"{address}\0{name}".encode()).hexdigest()
        self._marker = config_folder() / "pins" / f"{unkeyed}.known"

    def require(self, offered: str, wanted: str | None) -> None:
        """Refuse the root that the server offers, unless it is the wanted or remembered one."""
        if wanted is not None and not re.fullmatch(r"\s*[0-9a-fA-F]{64}\s*", str(wanted)):
            raise InputError(f"root= must be 64 hex digits, got {wanted!r}")
        expected = wanted.strip().lower() if wanted else self._remembered()
        if expected not in (None, offered):
            raise ModelChangedError(
                f"{self._name!r} at {self._address} has the root {offered}, not {expected}. If its "
                f"publisher confirms that root, accept it with {self._how_to_pin}."
            )

    def keep(self, root: str, *, named: bool) -> None:
        """Remember a root that `require` has accepted. `named` says that the user gave it."""
        stored = self._pin if named or self._pin.path.exists() else self._sighting
        try:
            if not stored.holds(root):
                stored.write(root)
        except OSError as error:
            raise VeilmulError(f"cannot store the pin in {stored.path}: {error.strerror}") from None
        with contextlib.suppress(OSError):  # a pin from release 0.1.0 may be in a read-only folder
            self._marker.touch(0o600)

    @property
    def _how_to_pin(self) -> str:
        return f"client.model({self._name!r}, root=...), or with --root"

    def _remembered(self) -> str | None:
        for stored in [self._pin] if self._hides_inputs else [self._pin, self._sighting]:
            try:
                if stored.path.exists():
                    return stored.read()
            except (Damaged, OSError):
                # Unlike a cache it is not rebuilt: that would trust whatever the server offers now.
                raise ModelChangedError(
                    f"the pin in {stored.path} is damaged. Get the root from the model's "
                    f"publisher, and pin it again with {self._how_to_pin}."
                ) from None
        if self._marker.exists() and not self._sighting.path.exists():
            raise ModelChangedError(
                f"{self._name!r} at {self._address} was pinned under another key. Get the root "
                f"from the model's publisher, and pin it again with {self._how_to_pin}."
            )
        if self._hides_inputs:
            raise InputError(
                f"{self._name!r} at {self._address} has no trusted root. A model that the server "
                "chose could read your inputs out through timing, so its own word will not do. Get "
                "the root from the model's publisher, or compute it from the checkpoint with "
                f"`veilmul-server root`, and pass it once with {self._how_to_pin}."
            )
        return None


class _StoredRoot:
    """A root in a sealed file."""

    def __init__(self, keys: Keys, kind: str, name: str, address: str) -> None:
        self._keys, self._purpose = keys, f"{kind} of {name} at {address}"
        self.path: Path = config_folder() / "pins" / keys.pseudonym(kind, name, address).hex()

    def read(self) -> str:
        root = np.empty(ROOT_BYTES, np.uint8)
        with self.path.open("rb") as file:
            Unsealer(file, self._keys, self._purpose).fill(root)
        return root.tobytes().hex()

    def holds(self, root: str) -> bool:
        try:
            return self.read() == root
        except (Damaged, OSError):
            return False

    def write(self, root: str) -> None:
        seal(self.path, self._keys, self._purpose, [np.frombuffer(bytes.fromhex(root), np.uint8)])
