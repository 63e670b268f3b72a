"""`veilmul seal` and `veilmul verify`."""

import json

import pandas as pd
import pytest
from typer.testing import CliRunner

from veilmul import InputError, IntegrityError
from veilmul.cli import app


def veilmul(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data.csv"


def write(path, rows):
    path.write_text("name,n\n" + "".join(f"{row},1\n" for row in rows))


@pytest.mark.parametrize(
    ("before", "now", "wanted"),
    [
        ("abcd", "abcd", []),
        ("abcd", "aXcd", [("changed", 3, 3)]),
        ("abcd", "Xabcd", [("added", None, 2)]),
        ("abcd", "acd", [("removed", 3, None)]),
        ("abcd", "abbcd", [("added", None, 4)]),
        ("abcd", "bcda", [("moved", 2, 5)]),
        ("aaaaa", "aaXaa", [("changed", 4, 4)]),
        ("abcdef", "bcXefY", [("removed", 2, None), ("changed", 5, 4), ("added", None, 7)]),
    ],
)
def test_verify_names_the_rows(data, before, now, wanted):
    write(data, before)
    root = veilmul("seal", data).stdout.strip()
    write(data, now)
    done = veilmul("verify", data, "--root", root, "--json")
    assert [tuple(row.values()) for row in json.loads(done.stdout)["rows"]] == wanted
    assert done.exit_code == bool(wanted)


def test_many_changes_in_a_long_table(data):
    write(data, [f"r{n}" for n in range(6000)])
    veilmul("seal", data)
    write(data, [f"r{n}" if n % 3 else f"x{n}" for n in range(6000)])
    lines = veilmul("verify", data).stdout.splitlines()
    assert lines == [f"changed: row {n} (row {n} when sealed)" for n in range(2, 6002, 3)]


def test_the_root_is_of_the_cells_and_their_names(data):
    write(data, "ab")
    veilmul("seal", data)
    data.write_bytes(b'\xef\xbb\xbfname;n\r\n"a";1\r\n\r\nb;1\r\n')
    assert veilmul("verify", data).exit_code == 0
    data.write_text("name,m\na,1\nb,1\n")
    done = veilmul("verify", data)
    assert (done.exit_code, done.stdout) == (1, "columns: 'name', 'm' ('name', 'n' when sealed)\n")


def test_the_last_bit_of_a_stored_number_counts(tmp_path):
    path = tmp_path / "data.parquet"
    pd.DataFrame({"x": [0.3]}).to_parquet(path)
    veilmul("seal", path)
    pd.DataFrame({"x": [0.1 + 0.2]}).to_parquet(path)
    assert veilmul("verify", path).exit_code == 1


def test_pictures_are_covered(data):
    write(data, ["a.png"])
    data.with_name("a.png").write_bytes(b"one")
    veilmul("seal", data, "--image", "name")
    data.with_name("a.png").write_bytes(b"two")
    assert veilmul("verify", data).stdout == "changed: row 2 (row 2 when sealed)\n"


def test_a_seal_cannot_be_swapped_edited_or_lost(data):
    write(data, "ab")
    root, seal = veilmul("seal", data).stdout.strip(), data.with_name("data.csv.seal.json")
    write(data, "ax")
    with pytest.raises(InputError, match="seals other contents"):
        veilmul("seal", data)
    with pytest.raises(InputError, match="is an input"):
        veilmul("seal", data, "--seal", data, "--replace")
    new_root = veilmul("seal", data, "--replace").stdout.strip()
    with pytest.raises(IntegrityError, match="not the one"):
        veilmul("verify", data, "--root", root)
    seal.write_text(seal.read_text().replace(new_root, root))
    with pytest.raises(IntegrityError, match="altered"):
        veilmul("verify", data, "--root", root)
    seal.write_text("{")
    with pytest.raises(InputError, match="not a seal"):
        veilmul("verify", data)
