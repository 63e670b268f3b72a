"""Tables as people save them give the clean file's values, or a message that names the cause."""

import csv
import zipfile
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest
from typer.testing import CliRunner

from veilmul import InputError
from veilmul.cli import app
from veilmul_common.seals import Seal
from veilmul_common.tables import Spelling, check_output, grid, read_table, write_table

CLEAN = "name,value\nA,1234.5\nB,-0.25\n"


@pytest.fixture
def read(tmp_path):
    def read(text, expected=(), **spelling):
        path = tmp_path / "t.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(path, expected, Spelling(**spelling))

    return read


def contents(table):
    values = table.numbers([table.column("value")])[:, 0].tolist()
    return dict(zip(table.texts(table.column("name")), values, strict=True))


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("expected", [(), ("name", "value")])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,\n  \n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "Book of 2024\n\n" + CLEAN,
        "Book\nExported:,2024-01-05\n" + CLEAN,
        "sep=|\n" + CLEAN.replace(",", "|"),
        " NAME ;Value\nA;1234,5\nB;-0,25\n",
        "Book, daily\nname;value\nA;1.234,50\nB;\u22120,25\n",
        "name;value\nA;1\u00a0234,5 €\nB;0,25-\n",
        'name,value\nA,"$1,234.50"\nB,($0.25)\n',
        'name,value\nA,"1234,5"\nB,"-0,25"\n',
        "name;value\nA;1'234.5\nB;-25%\n",
        ",value,name\n0,1.2345E3,A\n1,-.25,B\n",
    ],
)
def test_spellings_of_one_table(read, text, expected):
    assert contents(read(text, expected)) == {"A": 1234.5, "B": -0.25}


@pytest.mark.parametrize(
    ("text", "spelling", "value"),
    [
        ('name,value\nA,"250,000"\n', {}, 250_000),
        ("name,value\nA,1.234\n", {}, 1.234),
        ('name,value\nA,"12,34,567"\n', {}, 1_234_567),
        ("name;value\nA;1.234\nB;1.000.000\n", {}, 1234),
        ("name;value\nA;1.234\nB;0.5\n", {}, 1.234),
        ("name;value\nA;1.234\n", {"decimal": "comma"}, 1234),
        ("name;value\nA;1,234\n", {"decimal": "comma"}, 1.234),
        ("name,value\nA,7\n".encode("utf-16"), {"encoding": "utf-16"}, 7),
    ],
)
def test_the_decimal_mark_comes_from_the_file_or_the_user(read, text, spelling, value):
    assert contents(read(text, **spelling))["A"] == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name;value\nA;5\nB;1.234\n", "row 3, column 'value': '1.234' is .* --decimal"),
        ("name;value\nA;1.5\nB;2.5\nC;3,5\n", "row 4.*'3,5' is not a number with a decimal point"),
        ("name,value\nA,4,000,000\nB,5\n", "row 2: '000' is in column 3, which has no name"),
        ("name,value\nA,$5\nB,£5\n", "row 3.*same currency"),
        ("name,value\n\nA,about 5\n", "row 3.*'about 5' is not a number"),
        ("name,other,value\nA,1,2\nB,2\nC,1,2\n", "row 3: the row has 2 cells, where 3 belong"),
        ("name,value\nA,inf\n", "row 2.*not a number"),
        ("name,value\nA,1e999\n", "row 2.*not a number"),
        ("name,value\nA,#DIV/0!\n", "row 2.*not a number"),
        ('name,value\n"A,1\nB,2\n', "row 2: check the quotation marks"),
        ("name,value,VALUE\nA,1,2\n", "row 1: two columns are named 'value'"),
        ("name,worth\nA,1\n", "row 1: no column is named 'value'; found 'name', 'worth'"),
        ("name,value\n", "no rows under the header"),
        ("1.5,2\n3,4\n", "must start with a row of column names"),
        ("", "the file is empty"),
        ("name,value\nZürich,1\n".encode("cp1252"), "not utf-8 text.*--encoding"),
    ],
)
def test_what_is_wrong_or_unclear_is_named(read, text, message):
    with pytest.raises(InputError, match=rf"t\.csv.*{message}"):
        contents(read(text))


def test_empty_cells_at_the_end_may_be_left_out(read):
    values = contents(read("name,value,note\nA\nB\nC,1\nD,2,ok\n"))
    np.testing.assert_equal(values, {"A": np.nan, "B": np.nan, "C": 1, "D": 2})


def test_text_tables_keep_their_text(read):
    table = read('text,label\n"Lost, or\nstolen; ""new""",NA\n007;a,=1\n')
    assert table.texts(0) == ['Lost, or\nstolen; "new"', "007;a"]
    assert table.texts(1) == ["NA", "=1"]
    assert table.place(1).endswith("row 4")
    assert read("text\nfirst one\nsecond one\n").texts(0) == ["first one", "second one"]


def test_a_table_of_many_blocks_keeps_its_order(read, rng, monkeypatch):
    monkeypatch.setattr(grid, "_BLOCK_CELLS", 50)
    values = rng.standard_normal((200, 3))
    table = read("Title\n" + pd.DataFrame(values, columns=[*"abc"]).to_csv(index=False))
    assert np.array_equal(table.numbers([0, 1, 2]), values)


@pytest.mark.parametrize(
    "spelled",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%Y%m%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d/%m/%y",
        "%m/%d/%y",
        "%d %b %Y",
        "%d-%b-%y",
        "%B %d, %Y",
        "%a, %d %b %Y",
        "%Y-%m-%dT23:30:00-05:00",
        "%m/%d/%Y 4:00 PM",
        "%Y年%m月%d日",
    ],
)
def test_spellings_of_dates(read, spelled):
    days = [date(2024, 1, 30), date(2024, 1, 31), date(2024, 2, 1)]
    table = read("day;x\n" + "".join(f"{day.strftime(spelled)};1\n" for day in days))
    assert table.dates(0) == days


def test_serial_numbers_and_months_are_dates(read):
    table = read("day,x\n45322,1\n2024-02,1\nMar 2024,1\n2 Mai 2024,1\n")
    assert table.dates(0) == [date(2024, *day) for day in ((1, 31), (2, 1), (3, 1), (5, 2))]


def test_unclear_dates_need_an_order(read):
    text = "day,x\n01/01/2024,1\n01/02/2024,1\n"
    with pytest.raises(InputError, match=r"row 3: day and month are unclear.*--dates dmy"):
        read(text).dates(0)
    assert read(text, dates="dmy").dates(0)[1] == date(2024, 2, 1)
    assert read(text, dates="mdy").dates(0)[1] == date(2024, 1, 2)
    with pytest.raises(InputError, match="row 4: '01/15/2024' is not a date in the order"):
        read("day,x\n13/01/2024,1\n14/01/2024,1\n01/15/2024,1\n").dates(0)
    with pytest.raises(InputError, match="row 2: '2023-02-29' is not a date"):
        read("day,x\n2023-02-29,1\n").dates(0)


def test_a_workbook_with_notes_an_offset_and_numbers_as_text(tmp_path):
    rows = [[], [None, "Title"], [None, "Name", "Value", "Day"]]
    rows += [[None, 7203, 1.234, datetime(2024, 1, 2)], [None, "B", "2,5", "2024-01-03"]]
    table = read_table(workbook(tmp_path / "t.XLSX", notes=[["Read me"]], data=rows))
    assert contents(table) == {"7203": 1.234, "B": 2.5}
    assert table.dates(table.column("day")) == [date(2024, 1, 2), date(2024, 1, 3)]
    assert table.place(1).endswith("sheet 'data', row 5")


def test_sheets_are_chosen_by_their_columns_or_by_name(tmp_path):
    sheets = {"old": [["name", "value"], ["A", 1]], "new": [["name", "value"], ["A", 2]]}
    path = workbook(tmp_path / "t.xlsx", **sheets, other=[["x", "y"], [3, 4]])
    assert read_table(path, ["x"]).names == ["x", "y"]
    assert contents(read_table(path, ["name"], Spelling(sheets=["NEW"]))) == {"A": 2}
    with pytest.raises(InputError, match=r"'old' and .*'new' could both be meant"):
        read_table(path, ["name"])
    with pytest.raises(InputError, match="no sheet 'newer'"):
        read_table(path, spelling=Spelling(sheets=["newer"]))


@pytest.mark.parametrize("kind", [int, Decimal])
def test_long_ids_in_parquet_keep_every_digit(tmp_path, kind):
    def stored(*ids):
        pd.DataFrame({"id": [*map(kind, ids)]}).to_parquet(tmp_path / "t.parquet")
        return read_table(tmp_path / "t.parquet")

    ids = [7, 4111111111111111, 2**60, 2**60 + 1]
    assert stored(*ids).texts(0) == [*map(str, ids)]
    assert stored(*ids).numbers([0])[:, 0].tolist() == [*map(float, ids)]
    assert Seal.of(stored(2**60 + 1), tmp_path).root != Seal.of(stored(2**60 + 2), tmp_path).root


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.zip", "t.xls", "absent.csv", "."])
def test_files_that_are_not_what_they_claim(tmp_path, name):
    if name.startswith("t."):
        (tmp_path / name).write_text(CLEAN)
    with pytest.raises(InputError, match=tmp_path.name):
        read_table(tmp_path / name)


def test_limits_hold_for_what_a_file_unpacks_to(tmp_path, read, monkeypatch):
    monkeypatch.setattr(grid, "MAX_BYTES", 10_000)
    monkeypatch.setattr(grid, "MAX_CELLS", 1000)
    with zipfile.ZipFile(tmp_path / "t.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("t.csv", CLEAN + "\n" * 20_000)
    with pytest.raises(InputError, match="over the limit"):
        read_table(tmp_path / "t.zip")
    with pytest.raises(InputError, match="at most 1,000 cells"):
        read("a" + "," * 100 + "\n" + "1\n" * 100)


NAMES = ["=1+1", "+a", "-b", "@c", " =d", "#N/A", "e;=f", "Zürich", "\x1b[31m"]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_what_is_written_reads_back(tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    write_table(pd.DataFrame({"name": ["A", "NA"], "value": [-1 / 8, np.nan]}), path)
    np.testing.assert_equal(contents(read_table(path)), {"A": -1 / 8, "NA": np.nan})
    assert [*tmp_path.iterdir()] == [path]


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    frame = pd.DataFrame({"=name": NAMES, "kind": pd.Categorical(["=x"] * 9), "value": -1.5})
    write_table(frame, tmp_path / "out.csv")
    write_table(frame, tmp_path / "out.xlsx")
    lines = (tmp_path / "out.csv").read_text(encoding="utf-8").splitlines()
    header, *rows = csv.reader(lines)
    assert header[0] == "'=name"
    assert [row[0] for row in rows] == [f"'{name}" for name in NAMES[:5]] + NAMES[5:]
    assert lines[7] == '"e;=f","\'=x",-1.5'
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [cell.value for cell in cells] == ["=name", *NAMES[:-1], "\\x1b[31m"]
    assert {cell.data_type for cell in cells} == {"s"}


def test_an_output_is_never_an_input_under_another_name(tmp_path):
    (tmp_path / "in.csv").write_text(CLEAN)
    (tmp_path / "soft.csv").symlink_to("in.csv")
    (tmp_path / "hard.csv").hardlink_to(tmp_path / "in.csv")
    for name in ("in.csv", "soft.csv", "hard.csv"):
        with pytest.raises(InputError, match="is an input"):
            check_output(tmp_path / name, [".csv"], [tmp_path / "in.csv"])


def test_a_seal_needs_the_pictures_that_it_is_to_cover(tmp_path):
    def veilmul(command, *options):
        arguments = [command, str(tmp_path / "t.csv"), *options]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    (tmp_path / "t.csv").write_text(f"image,note\na.png,{'x' * 300}\n")
    for column in ("image", "note"):
        with pytest.raises(InputError, match=f"row 2, column '{column}': there is no file"):
            veilmul("seal", "--image", column)
    (tmp_path / "a.png").write_bytes(b"one")
    veilmul("seal", "--image", "image")
    (tmp_path / "a.png").unlink()
    assert veilmul("verify").stdout == "changed: row 2 (row 2 when sealed)\n"
