"""The Merkle tree."""

import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from veilmul import IntegrityError
from veilmul_common import merkle
from veilmul_common.merkle import MerkleTree


def tree_of(contents):
    tree = MerkleTree()
    for key, value in contents.items():
        tree.put(key, value)
    return tree


def sha256(*parts):
    return hashlib.sha256(b"".join(parts)).digest()


def test_the_hashes_are_the_documented_ones():
    assert (sha256(b"a")[0] >> 7, sha256(b"b")[0] >> 7) == (1, 0)
    a, b = (
        sha256(b"\0", sha256(key), sha256(value)) for key, value in ((b"a", b"1"), (b"b", b"2"))
    )
    assert tree_of({"a": b"1"}).root == a
    assert tree_of({"a": b"1", "b": b"2"}).root == sha256(b"\1\0", b, a)


@given(
    st.lists(st.tuples(st.text("abc", max_size=3), st.none() | st.binary(max_size=2)), max_size=80)
)
def test_the_root_depends_only_on_the_contents(changes):
    tree, contents = MerkleTree(), {}
    for key, value in changes:
        before, was = tree.root, contents.get(key)
        if value is not None:
            tree.put(key, value)
            contents[key] = value
        elif contents.pop(key, None) is not None:
            tree.delete(key)
        else:
            with pytest.raises(KeyError):
                tree.delete(key)
        assert (tree.root == before) == (value == was)
    assert tree.root == tree_of(dict(sorted(contents.items()))).root
    for key, value in contents.items():
        merkle.verify(tree.root, key, value, tree.proof(key))


def test_a_proof_proves_nothing_else():
    tree = tree_of({str(n): bytes([n]) for n in range(20)})
    proof = tree.proof("3")
    (bit, sibling), *rest = proof
    for key, value, steps in [
        ("3", b"\4", proof),
        ("4", b"\3", proof),
        ("3", b"\3", rest),
        ("3", b"\3", proof[::-1]),
        ("3", b"\3", [(bit + 1, sibling), *rest]),
        ("3", b"\3", [(bit, sibling[::-1]), *rest]),
        ("3", b"\3", [(999, sibling), *rest]),
    ]:
        with pytest.raises(IntegrityError):
            merkle.verify(tree.root, key, value, steps)


def test_each_operation_hashes_a_logarithmic_number_of_nodes(monkeypatch):
    tree, joins, join = tree_of({f"row {n}": b"" for n in range(4096)}), [], merkle._join
    monkeypatch.setattr(merkle, "_join", lambda *nodes: joins.append(1) or join(*nodes))
    tree.put("new", b"")
    tree.put("row 7", b"changed")
    tree.delete("row 8")
    assert len(joins) < 3 * 20
    assert max(len(tree.proof(f"row {n}")) for n in range(9, 4096)) < 24
