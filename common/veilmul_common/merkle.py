"""A Merkle tree over named values, with insert, update, delete and proofs in O(log n).

A leaf's place is given by the SHA-256 of its key, and a node splits on the first bit at which the
keys below it differ. So the root depends only on the contents, and the tree is balanced for any
keys. A node's hash covers its bit: no root can prove two values for one key.

    leaf = SHA-256(0x00, SHA-256(key), SHA-256(value))      node = SHA-256(0x01, bit, left, right)
"""

import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from veilmul_common.errors import IntegrityError

if TYPE_CHECKING:
    from typing_extensions import Buffer

ROOT_BYTES = 32
EMPTY_ROOT = hashlib.sha256(b"\x02").digest()

_BITS = 256


class ProofStep(NamedTuple):
    """One level of a proof: the bit that a node splits on, and the other child's hash."""

    bit: int
    sibling: bytes


class _Node(NamedTuple):
    digest: bytes
    place: int  # that of some leaf below
    bit: int = _BITS  # a leaf comes after every bit
    children: tuple["_Node", ...] = ()


class MerkleTree:
    """A set of named values under one root, which can prove each of them."""

    def __init__(self) -> None:
        self._top: _Node | None = None

    @property
    def root(self) -> bytes:
        return self._top.digest if self._top else EMPTY_ROOT

    def put(self, key: str, value: "Buffer") -> None:
        """Insert or update."""
        leaf = _leaf(key, value)
        self._top = _insert(self._top, leaf) if self._top else leaf

    def delete(self, key: str) -> None:
        *path, _ = self._path(key)
        place, rest = _place(key), None
        for node in reversed(path):
            other = node.children[1 - _side(place, node.bit)]
            rest = _join(node.bit, rest, other) if rest else other
        self._top = rest

    def proof(self, key: str) -> list[ProofStep]:
        """From the leaf up."""
        place = _place(key)
        *path, _ = self._path(key)
        return [
            ProofStep(n.bit, n.children[1 - _side(place, n.bit)].digest) for n in reversed(path)
        ]

    def _path(self, key: str) -> list[_Node]:
        place, path = _place(key), [self._top] if self._top else []
        while path and path[-1].children:
            path.append(path[-1].children[_side(place, path[-1].bit)])
        if not path or path[-1].place != place:
            raise KeyError(key)
        return path


def verify(root: bytes, key: str, value: "Buffer", proof: Iterable[ProofStep]) -> None:
    """Raise IntegrityError unless the tree with this root has `value` under `key`."""
    node = _leaf(key, value)
    for bit, sibling in proof:
        if not 0 <= bit < node.bit or len(sibling) != ROOT_BYTES:
            raise IntegrityError(f"the proof for {key!r} is malformed")
        node = _join(bit, node, _Node(sibling, 0))
    if node.digest != root:
        raise IntegrityError(f"{key!r} does not match the root")


def _place(key: str) -> int:
    return int.from_bytes(hashlib.sha256(key.encode()).digest())


def _side(place: int, bit: int) -> int:
    return place >> (_BITS - 1 - bit) & 1


def _leaf(key: str, value: "Buffer") -> _Node:
    place = _place(key)
    content = b"\x00" + place.to_bytes(_BITS // 8) + hashlib.sha256(value).digest()
    return _Node(hashlib.sha256(content).digest(), place)


def _join(bit: int, node: _Node, other: _Node) -> _Node:
    left, right = (other, node) if _side(node.place, bit) else (node, other)
    digest = hashlib.sha256(bytes((1, bit)) + left.digest + right.digest).digest()
    return _Node(digest, node.place, bit, (left, right))


def _insert(node: _Node, leaf: _Node) -> _Node:
    first_difference = _BITS - (node.place ^ leaf.place).bit_length()
    if first_difference < node.bit:
        return _join(first_difference, leaf, node)
    if not node.children:
        return leaf
    side = _side(leaf.place, node.bit)
    return _join(node.bit, _insert(node.children[side], leaf), node.children[1 - side])
