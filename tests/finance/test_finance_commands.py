"""The finance commands, on files as analysts have them."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from currency_converter import CURRENCY_FILE

from support.harness import TappedServer, forbid_own_pads
from support.rig import ROOT
from veilmul import cli, finance
from veilmul.net.link import Link

BOOK = "asset,value\nUSD,4000000\nGBP,-1500.5\n"
VAR = "var p.csv --positions b.csv --local --json --seed 1 --paths 1000"


@pytest.fixture
def veilmul(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["veilmul", *line.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed

    return run


@pytest.fixture
def prices(tmp_path, rng):
    levels = [1.1, 1500, 8] * np.exp(0.01 * rng.standard_normal((300, 3)).cumsum(axis=0))
    days = pd.bdate_range("2023-01-02", periods=300, name="Date")
    frame = pd.DataFrame(levels.round(4), days, ["USD", "GBP", "NOK"])
    frame.to_csv(tmp_path / "p.csv")
    (tmp_path / "b.csv").write_text(BOOK)
    return frame


def risk(veilmul, line=VAR):
    result = json.loads(veilmul(line).out)
    return result["var"], result["es"]


def german(frame):
    spelled = frame.map(lambda x: f"{x:,.4f}".translate(str.maketrans(",.", ".,")))
    return "\ufeffKurse\n\n" + spelled.to_csv(sep=";", date_format="%d.%m.%Y")


SAVED = {
    "like the ECB's": lambda f: (
        f[::-1].assign(CYP=np.nan).to_csv(na_rep="N/A", lineterminator=",\n")
    ),
    "German": german,
    "American": lambda f: f.map("{:,}".format).to_csv(date_format="%m/%d/%Y"),
    "other names": lambda f: f.rename(columns=lambda name: f" {name.lower()} ").to_csv(),
    "dates last": lambda f: f.rename_axis("When").reset_index().iloc[:, ::-1].to_csv(),
    "unnamed dates": lambda f: f.rename_axis(None).to_csv(),
    "others start late": lambda f: f.assign(NOK=f["NOK"][200:], note="ok", oil=-1).to_csv(),
    "units and a total": lambda f: (
        f.to_csv().replace("NOK\n", "NOK\n,EUR,EUR,EUR\n") + "Total,1,2,3\nSource: ECB\n"
    ),
    "empty holidays": lambda f: f.asfreq("D").to_csv(),
    "three header rows": lambda f: (
        "Price,Close,Close,Close\nTicker,USD,GBP,NOK\nDate,,,\n" + f.to_csv(header=False)
    ),
}


@pytest.mark.parametrize("way", SAVED)
def test_prices_as_people_save_them(veilmul, prices, way):
    clean = risk(veilmul)
    Path("p.csv").write_text(SAVED[way](prices), encoding="utf-8")
    assert risk(veilmul) == pytest.approx(clean, rel=1e-12)


def test_excel_and_parquet(veilmul, prices):
    clean = risk(veilmul)
    with pd.ExcelWriter("both.xlsx") as book:
        pd.read_csv("b.csv").to_excel(book, sheet_name="book", index=False)
        prices.to_excel(book, sheet_name="prices", startrow=2)
    prices.rename_axis(None).tz_localize("Asia/Tokyo").to_parquet("p.parquet")
    assert risk(veilmul, VAR.replace("p.csv", "both.xlsx").replace("b.csv", "both.xlsx")) == clean
    assert risk(veilmul, VAR.replace("p.csv", "p.parquet")) == clean


@pytest.mark.parametrize(
    "book",
    [
        "Value;ASSET\n-1.500,5; gbp\n4.000.000;usd\n",
        'asset,value\nUSD,"3,000,000"\nGBP,"(1,500.50)"\nusd,1e6\n',
        BOOK + "Total,3998499.5\n",
        "```\n" + BOOK.replace("value\n", "value\n,EUR\n") + "```\n",
    ],
)
def test_positions_as_people_save_them(veilmul, prices, book):
    clean = risk(veilmul)
    Path("b.csv").write_text(book)
    assert risk(veilmul) == clean


def test_the_ecbs_own_file(veilmul, prices):
    with zipfile.ZipFile(CURRENCY_FILE) as archive:
        rates = pd.read_csv(archive.open(archive.namelist()[0]), index_col="Date")
    (1 / rates[["USD", "GBP"]].sort_index().tail(501)).to_csv("p.csv")
    Path("ecb.zip").symlink_to(CURRENCY_FILE)
    line = VAR.replace("p.csv", "ecb.zip --invert")
    assert risk(veilmul, line) == pytest.approx(risk(veilmul), rel=1e-9)
    Path("b.csv").write_text(BOOK + "CYP,5\n")
    assert "'CYP' ends on 2007-12-31" in veilmul(line, 2).err


def with_price(frame, rows, value):
    frame = frame.copy()
    frame.iloc[rows, 1] = value
    return frame


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: with_price(f, 7, 0), "p.csv, row 9: the price of 'GBP' on 2023-01-11 is 0"),
        (lambda f: with_price(f, 7, -2)[::-1], "p.csv, row 294: the price of 'GBP'"),
        (lambda f: pd.concat([f, f[3:4]]), "p.csv, row 302: 2023-01-05 is a duplicate of row 5"),
        (lambda f: f.drop(columns="GBP"), "b.csv, row 3: no prices for 'GBP' in p.csv"),
        (lambda f: f.assign(GBP=np.nan), "p.csv: the column 'GBP' has no values"),
        (lambda f: f.assign(gbp=1.0), "p.csv: two columns are named 'GBP'"),
        (lambda f: f[:30], "p.csv, row 2: too little history: the table starts on 2023-01-02"),
        (lambda f: with_price(f, slice(200), np.nan), "p.csv, row 202: too little history: 'GBP'"),
        (lambda f: with_price(f, slice(100, 200), np.nan), "row 202: too little history: 'GBP'"),
        (lambda f: with_price(f, slice(280, None), np.nan), "p.csv, row 281: 'GBP' ends on"),
        (
            lambda f: f.assign(GBP=f["GBP"][::3]),
            "have a value for every series. 'GBP' lacks the most",
        ),
        (lambda f: f[:5].set_axis(f.index[:5].strftime("%d/%m/%Y")), "p.csv, row 2: day and month"),
        (lambda f: with_price(f.astype(str), 7, "12o"), "p.csv, row 9, column 'GBP': '12o' is not"),
    ],
)
def test_faulty_prices_get_file_row_and_cause(veilmul, prices, change, message):
    change(prices).to_csv("p.csv")
    printed = veilmul(VAR, 2)
    assert veilmul(VAR + " --invert", 2) == printed
    assert message in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)


@pytest.mark.parametrize("row", ["NOK,", "NOK,N/A", ",5", "Total,5", "CHF,0"])
def test_no_position_is_dropped(veilmul, prices, row):
    Path("b.csv").write_text(f"{BOOK}{row}\n")
    assert "b.csv, row 4" in veilmul(VAR, 2).err


def test_a_late_start_shortens_only_a_window_that_was_not_asked_for(veilmul, prices):
    wanted = risk(veilmul, VAR + " --window 279")
    with_price(prices, slice(20), np.nan).to_csv("p.csv")
    result = json.loads(veilmul(VAR).out)
    assert (result["var"], result["es"]) == pytest.approx(wanted, rel=1e-12)
    assert result["notes"] == ["'GBP' starts on 2023-01-30: the window is 279 days."]
    assert "Ask for a window of 279" in veilmul(VAR + " --window 280", 2).err


@pytest.mark.parametrize(
    "layout",
    [
        lambda c: c.to_csv(),
        lambda c: c.to_csv(index_label="name"),
        lambda c: c.to_csv(index=False),
        lambda c: c.assign(asset=c.index, note="checked").iloc[::-1, ::-1].to_csv(index=False),
    ],
)
def test_a_covariance_file(veilmul, prices, layout):
    covariance = np.log(prices).diff().cov()
    Path("c.csv").write_text(layout(covariance))
    book = finance.read_positions("b.csv")
    wanted = finance.value_at_risk(
        None, book, client=None, covariance=covariance, seed=1, paths=1000
    )
    assert risk(veilmul, VAR + " --covariance c.csv") == (wanted.var, wanted.es)


COMMANDS = {
    "var p.csv --positions b.csv --paths 1000 --seed 1": "contributions",
    "backtest p.csv --positions b.csv --paths 1000 --days 30 --seed 1": "days",
    "basket p.csv --positions b.csv --days 20 --paths 500 --seed 1": "options",
    "market --markets 3 --steps 5 --scenarios 2 --seed 1 --compare": "states",
    "bifurcation --points 4 --settle 3 --steps 2 --seed 1": "points",
    "exposures p.csv --factors p.csv --factor nok": "exposures",
    "forecast p.csv --steps 2": "forecasts",
}


@pytest.mark.parametrize("line", COMMANDS)
def test_each_command_agrees_with_local_in_every_form(veilmul, prices, server, monkeypatch, line):
    monkeypatch.setenv("VEILMUL_SERVER", server.address)
    printed = veilmul(f"{line} --insecure --output out.csv --plot out.png")
    assert "products checked" in printed.out
    assert "--local would be quicker" in printed.err
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")
    local = json.loads(veilmul(f"{line} --local --json").out)
    assert local["offload"] is None
    wanted = pd.DataFrame(local[COMMANDS[line]])
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), wanted, rtol=1e-4, check_dtype=False)


def test_public_prices_save_32_kib_a_row(veilmul, prices, server):
    line = VAR.replace("--local", f"--server {server.address} --insecure")
    hidden, public = (json.loads(veilmul(line + flag).out) for flag in ("", " --public-prices"))
    assert hidden["offload"]["bytes_received"] - public["offload"]["bytes_received"] > 1000 << 15
    assert hidden["var"] == pytest.approx(public["var"], rel=1e-5)


def test_a_dealer_makes_the_pads_and_never_gets_the_servers_token(
    veilmul, prices, server, monkeypatch
):
    line = VAR.replace("--local", f"--server {server.address} --insecure --public-prices")
    forbid_own_pads(monkeypatch)
    dialled = []
    monkeypatch.setattr(
        "veilmul.core.session.Link", lambda to, *a: dialled.append(to) or Link(to, *a)
    )
    with TappedServer() as dealer:
        found = risk(veilmul, f"{line} --token t --dealer {dealer.address}")
    assert found == pytest.approx(risk(veilmul), rel=1e-5)
    assert [(to.address, to.token) for to in dialled] == [
        (server.address, "t"),
        (dealer.address, None),
    ]
    assert "--dealer local goes with" in veilmul(f"{line} --dealer local", 2).err


def test_names_stay_text_everywhere(veilmul, prices):
    names = {"USD": "=[red]$\\frac{$", "GBP": "\x1b[2J[/b]"}
    prices.rename(columns=names).to_csv("p.csv")
    pd.read_csv("b.csv").replace(names).to_csv("b.csv", index=False)
    out = veilmul("var p.csv --positions b.csv --local --output o.xlsx --plot o.svg").out
    assert names["USD"] in out
    assert "\\x1b[2J[/b]" in out
    assert names["USD"] in Path("o.svg").read_text()
    cell = openpyxl.load_workbook("o.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == (names["USD"], "s")
    for line in ("forecast p.csv", "exposures p.csv --factors p.csv"):
        assert "\x1b" not in veilmul(f"{line} --local --plot o.svg").out
        assert names["USD"] in Path("o.svg").read_text()


@pytest.mark.parametrize(
    "flag", ["--output b.csv", "--output ./p.csv", "--output no/o.csv", "--plot o.doc"]
)
def test_outputs_are_checked_before_the_work(veilmul, prices, flag):
    assert veilmul(f"{VAR} {flag}", 2).out == ""
    assert Path("b.csv").read_text() == BOOK


def test_the_base_install_has_help_and_names_the_extra():
    script = """
import sys
sys.modules.update(dict.fromkeys(["pandas", "scipy", "matplotlib", "openpyxl", "pyarrow", "torch"]))
from veilmul.cli import main
main()
"""

    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-c", script, *arguments], text=True, capture_output=True
        )

    assert "--positions" in run("var", "--help").stdout
    done = run("market")
    assert (done.returncode, done.stderr) == (
        2,
        "error: this command needs Veilmul's [finance] extra installed\n",
    )


@pytest.mark.slow
def test_the_embedded_server_is_the_default(veilmul, prices):
    result = json.loads(veilmul(VAR.replace("--local", "")).out)
    assert result["offload"]["products_checked"] == 1024
    assert result["var"] == pytest.approx(risk(veilmul)[0], rel=1e-5)


@pytest.mark.slow
def test_the_demo_agrees_with_numpy():
    demo = ROOT / "examples" / "currency_risk.py"
    lines = subprocess.check_output([sys.executable, demo], text=True).replace(",", "").splitlines()
    private, plain = ([*map(float, line.split()[-2:])] for line in lines[3:5])
    assert private == pytest.approx(plain, rel=1e-5)
    assert "10240 products checked" in lines
