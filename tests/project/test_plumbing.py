"""The small things that client and server share: writing files, showing text, and extras."""

import os
import sys
import tomllib

import pytest

from support.rig import ROOT
from veilmul_common import extras, files
from veilmul_common.errors import InputError
from veilmul_common.text import printable, server_text


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "result"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), files.replacing(path) as draft:
        draft.write_text("half")
        raise ZeroDivisionError
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@pytest.mark.parametrize("writing", [files.replacing, files.creating_once])
def test_a_file_is_on_disk_before_it_appears_and_its_name_after(tmp_path, monkeypatch, writing):
    path, synced = tmp_path / "pin", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    with writing(path) as draft:
        draft.write_text("new")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_private_file_is_its_owners_and_a_replaced_one_keeps_its_mode(tmp_path):
    path, modes = tmp_path / "tenants", []
    for _ in range(2):
        with files.replacing(path, private=True) as draft:
            draft.write_text("new")
        modes.append(path.stat().st_mode & 0o777)
        path.chmod(0o640)
    assert modes == [0o600, 0o640]


def test_a_file_that_is_created_once_is_never_replaced(tmp_path):
    for content in ("first", "second"):
        with files.creating_once(tmp_path / "key") as draft:
            draft.write_text(content)
    assert (tmp_path / "key").read_text() == "first"


@pytest.mark.parametrize("show", [printable, server_text])
def test_text_can_neither_steer_a_terminal_nor_reorder_a_line(show):
    assert show("a\x1b[2Jb\u202ec\u2066d\u2028e\n") == r"a\x1b[2Jb\u202ec\u2066d\u2028e\n"
    for ordinary in ("Société Générale", "日本株", "می\u200cخواهم", "1\u00a0000"):
        assert show(ordinary) == ordinary


def test_each_extra_that_is_checked_for_exists(monkeypatch):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert extras._MODULES.keys() <= declared["optional-dependencies"].keys()
    extras.require_extra("finance")
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(InputError, match=r"this command needs Veilmul's \[finance\] extra"):
        extras.require_extra("finance")
