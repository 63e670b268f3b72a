"""A table's Merkle root, and the rows in which two tables differ.

The root covers the column names, and each row's cells as written, in order.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from cryptography.hazmat.primitives import hashes, hmac
from pydantic import Field

from veilmul_common.attention.recipe import Digest, Record, validated
from veilmul_common.errors import InputError, IntegrityError
from veilmul_common.files import replacing
from veilmul_common.merkle import MerkleTree
from veilmul_common.tables import Table
from veilmul_common.tables.differences import unmatched
from veilmul_common.tables.grid import require_bytes
from veilmul_common.tables.names import quoted
from veilmul_common.text import printable


class Seal(Record):
    """A table's root and the hash of each row, by which a later change can be named."""

    format: Literal[1] = 1
    root: Digest
    columns: list[str]
    image: str | None
    """The column that names pictures, whose bytes count as part of their rows."""
    rows: list[tuple[Annotated[int, Field(ge=0)], Digest]]
    """Each row's number in the file, which is for messages and not under the root, and its hash."""
    blinding_key: Digest | None = None

    @classmethod
    def of(cls, table: Table, folder: Path, image: str | None = None) -> "Seal":
        width = max(at for at, name in enumerate(table.names, 1) if name)
        pictures = table.texts(table.column(image)) if image else [""] * len(table)
        texts, numbers = table.body.texts[:, :width], table.body.numbers[:, :width]
        digests = []
        for row, picture in enumerate(pictures):
            cells = zip(texts[row].tolist(), numbers[row].tolist(), strict=True)
            values = [text if np.isnan(number) else number for text, number in cells]
            content = [values, _file_digest(folder / picture) if picture else None]
            digests.append(hashlib.sha256(json.dumps(content).encode()).hexdigest())
        rows = [*zip(table.body.rows.tolist(), digests, strict=True)]
        columns = table.names[:width]
        return cls(root=_root(columns, digests), columns=columns, image=image, rows=rows)

    @classmethod
    def read(cls, path: Path) -> "Seal":
        shown = printable(path)
        try:
            require_bytes(shown, path.stat().st_size)
            content = path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise InputError(f"{shown}: {error.strerror}") from None
        seal = validated(cls, content, f"{shown} is not a seal")
        if _root(seal.columns, seal.digests) != seal.root:
            raise IntegrityError(f"{shown} has been altered: its rows do not give its root")
        return seal

    def write(self, path: Path) -> None:
        with replacing(path) as draft:
            draft.write_text(self.model_dump_json() + "\n", encoding="utf-8")

    @property
    def public_root(self) -> str:
        """What a bundle records. Blinded, it binds to the data and says nothing of it."""
        if self.blinding_key is None:
            return self.root
        digest = hmac.HMAC(bytes.fromhex(self.blinding_key), hashes.SHA256())
        digest.update(bytes.fromhex(self.root))
        return digest.finalize().hex()

    @property
    def digests(self) -> list[str]:
        return [digest for _, digest in self.rows]


class Change(NamedTuple):
    """One row in which a table differs from its seal."""

    kind: Literal["changed", "added", "removed", "moved"]
    before: int | None
    """The row's number when it was sealed."""
    now: int | None


def changes(before: Seal, now: Seal) -> list[Change]:
    old, new = before.digests, now.digests
    gaps = [*unmatched(old, new)]
    gone: dict[str, list[int]] = {}
    for at in reversed([at for left, _ in gaps for at in left]):
        gone.setdefault(old[at], []).append(at)
    origins = {at: gone[new[at]].pop() for _, right in gaps for at in right if gone.get(new[at])}
    moved = set(origins.values())
    found = [Change("moved", before.rows[i][0], now.rows[j][0]) for j, i in origins.items()]
    for left, right in gaps:
        olds = [before.rows[at][0] for at in left if at not in moved]
        news = [now.rows[at][0] for at in right if at not in origins]
        found += (Change("changed", *pair) for pair in zip(olds, news, strict=False))
        found += (Change("removed", row, None) for row in olds[len(news) :])
        found += (Change("added", None, row) for row in news[len(olds) :])
    return found


def require_pictures(table: Table, folder: Path, image: str) -> None:
    """A seal made without a picture would vouch for none."""
    column = table.column(image)
    for row, name in enumerate(table.texts(column)):
        if name and not os.path.isfile(folder / name):  # noqa: PTH113
            raise InputError(
                f"{table.place(row, column)}: there is no file {quoted(name)}. Pictures are named "
                "relative to the table"
            )


def _root(columns: list[str], digests: list[str]) -> str:
    tree = MerkleTree()
    tree.put("columns", json.dumps(columns).encode())
    for index, digest in enumerate(digests):
        tree.put(f"row {index}", bytes.fromhex(digest))
    return tree.root.hex()


def _file_digest(path: Path) -> str:
    if not os.path.isfile(path):  # noqa: PTH113 (Path raises if a name is too long)
        return "missing"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
