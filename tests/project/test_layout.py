"""The rules of the code's layout that import-linter cannot hold."""

import ast
import re
from collections import Counter

import pytest

from support.rig import ROOT

PACKAGES = [ROOT / "client/veilmul", ROOT / "common/veilmul_common", ROOT / "server/veilmul_server"]


def public_classes():
    for path in (path for package in PACKAGES for path in package.rglob("*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                yield node


def test_public_classes_say_what_they_are_and_share_no_name():
    classes = list(public_classes())
    assert [node.name for node in classes if not ast.get_docstring(node)] == []
    assert [name for name, n in Counter(node.name for node in classes).items() if n > 1] == []


@pytest.mark.parametrize("package", ["client/veilmul", "server/veilmul_server"])
def test_few_files_are_loose(package):
    assert len(list((ROOT / package).glob("*.py"))) <= 8


def test_no_test_imports_another():
    importing = re.compile(r"^\s*(from|import) [\w.]*\btest_", re.M)
    tests = (ROOT / "tests").rglob("*.py")
    assert [path.name for path in tests if importing.search(path.read_text())] == []


def test_what_the_first_releases_docs_and_examples_imported_still_imports():
    names = (ROOT / "tests/project/released_names.txt").read_text().split()
    assert len(names) > 50
    for name in names:
        module, _, attribute = name.partition(":")
        exec(f"from {module} import {attribute}", {})
