"""Value at risk, backtests and basket options, against closed forms and against NumPy."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from support.harness import TappedServer
from veilmul import InputError, IntegrityError, finance
from veilmul.finance import Offload, offload, scenarios
from veilmul.finance.covariance import shrinkage

Z = stats.norm.ppf(0.99)


def priced(returns):
    levels = 100 * np.exp(np.vstack([np.zeros(returns.shape[1]), returns]).cumsum(axis=0))
    names = [f"A{number:03}" for number in range(returns.shape[1])]
    return pd.DataFrame(levels, pd.bdate_range("2020-01-01", periods=len(levels)), names)


def correlated(rng, days, assets, size=0.01):
    return size * (0.6 * rng.standard_normal((days, 1)) + 0.8 * rng.standard_normal((days, assets)))


def sample_covariance(prices):
    returns = np.log(prices).diff().dropna()
    return returns.T @ returns / len(returns)


@pytest.fixture
def client(server):
    with server.connect() as client:
        yield client


@pytest.fixture
def public(client):
    return Offload(client, public=True)


@pytest.fixture
def prices(rng):
    return priced(correlated(rng, 40, 4))


@pytest.fixture
def book(prices):
    return pd.Series([4e6, -1e6, 2e6], prices.columns[[2, 0, 1]])


@pytest.mark.parametrize("value", [1e6, -1e6])
def test_one_asset_is_lognormal(prices, public, value):
    sigma = np.sqrt(250 * sample_covariance(prices).iat[0, 0])
    risk = finance.value_at_risk(
        prices,
        pd.Series({"a000 ": value}),
        client=public,
        window=40,
        horizon=250,
        paths=100_000,
        seed=1,
    )
    side = -np.sign(value) * sigma
    assert abs(risk.var + value * np.expm1(side * Z)) < 3 * risk.var_error < 0.03 * risk.var
    es = value * (1 - np.exp(sigma**2 / 2) * stats.norm.cdf(side - Z) / 0.01)
    assert abs(risk.es - es) < 3 * risk.es_error < 0.03 * risk.es


@pytest.mark.parametrize("own_covariance", [False, True])
@pytest.mark.parametrize("freedom", [None, 5])
def test_a_book_of_small_moves_is_elliptical(rng, book, public, own_covariance, freedom):
    prices = priced(correlated(rng, 40, 4, size=1e-4))
    covariance = sample_covariance(prices)
    risk = finance.value_at_risk(
        prices, book, client=public, window=40, paths=50_000, seed=2, student_t=freedom,
        covariance=covariance.iloc[::-1] if own_covariance else None,
    )  # fmt: skip
    marginal = covariance.loc[book.index, book.index] @ book
    law = stats.t(freedom, scale=np.sqrt(3 / 5)) if freedom else stats.norm()
    sigma, point = np.sqrt(book @ marginal), law.ppf(0.99)
    assert abs(risk.var - sigma * point) < 3 * risk.var_error
    assert abs(risk.es - sigma * law.expect(lb=point, conditional=True)) < 3 * risk.es_error
    assert [*risk.contributions.index] == [*book.index]
    shares = book * marginal / sigma**2
    np.testing.assert_allclose(
        risk.contributions[["var", "es"]], np.outer(shares, [risk.var, risk.es])
    )


def test_the_errors_are_the_scatter_between_seeds(prices, book):
    covariance = sample_covariance(prices)
    runs = [
        finance.value_at_risk(None, book, client=None, covariance=covariance, paths=5000, seed=seed)
        for seed in range(200)
    ]
    for name in ("var", "es"):
        claimed = np.mean([getattr(run, f"{name}_error") for run in runs])
        assert np.std([getattr(run, name) for run in runs]) == pytest.approx(claimed, rel=0.15)


@pytest.mark.parametrize("own_covariance", [False, True])
def test_a_hedged_book_keeps_its_precision(rng, client, own_covariance):
    common = 0.01 * rng.standard_normal((60, 1))
    prices = priced(common + 1.4e-5 * rng.standard_normal((60, 2)))
    book, covariance = pd.Series([1e9, -1e9], prices.columns), sample_covariance(prices)
    net, gross = np.sqrt(book @ covariance @ book), book.abs() @ np.sqrt(np.diag(covariance))
    assert net / gross == pytest.approx(1e-3, rel=0.25)
    options = {"window": 60, "paths": 2048, "seed": 3, "confidence": 0.95}
    options["covariance"] = covariance if own_covariance else None
    remote, local = (
        finance.value_at_risk(prices, book, client=c, **options) for c in (client, None)
    )
    assert np.std(remote.losses - local.losses) < 1e-3 * net
    assert remote.var == pytest.approx(local.var, rel=1e-3)
    assert abs(remote.var - stats.norm.ppf(0.95) * net) < 3 * remote.var_error


@pytest.mark.parametrize(("net", "horizon"), [(1e-3, 250), (1e-5, 1), (1e-8, 10)])
def test_no_hedge_is_too_close(rng, client, net, horizon):
    prices = priced(0.01 * (rng.standard_normal((60, 1)) + net * rng.standard_normal((60, 2))))
    book = pd.Series([1e9, -1e9], prices.columns)
    options = {"window": 60, "paths": 1024, "seed": 3, "horizon": horizon}
    remote, local = (
        finance.value_at_risk(prices, book, client=c, **options) for c in (client, None)
    )
    assert np.std(remote.losses - local.losses) < 5e-3 * np.std(local.losses)
    assert client.stats.rows == 1024


def test_a_seed_fixes_the_scenarios_anywhere_and_in_any_batches(
    prices, book, client, public, monkeypatch
):
    def losses(where, seed=4, prices=prices, book=book):
        options = {"window": 40, "paths": 1000, "seed": seed, "student_t": 4}
        return finance.value_at_risk(prices, book, client=where, **options).losses

    local = losses(None)
    for where in (client, public):
        assert np.abs(losses(where) - local).max() < 1e-4 * local.std()
    assert abs(np.corrcoef(losses(None, seed=5), local)[0, 1]) < 0.15
    monkeypatch.setattr(offload, "_BATCH_ROWS", 300)
    np.testing.assert_allclose(
        losses(None, prices=prices.iloc[::-1, 2::-1], book=book[::-1]), local
    )


def test_a_seeded_run_repeats_exactly_whether_or_not_the_matrix_is_hidden(
    prices, book, client, public
):
    runs = [
        finance.value_at_risk(prices, book, client=where, window=40, paths=1000, seed=4).losses
        for where in (client, client, public)
    ]
    assert len({losses.to_numpy().tobytes() for losses in runs}) == 1


def test_a_close_hedge_is_redone_only_after_the_last_request(server, prices, book, monkeypatch):
    monkeypatch.setattr(offload, "_BATCH_ROWS", 256)
    options, events = {"window": 40, "paths": 1000, "seed": 4, "student_t": 4}, []
    wanted = finance.value_at_risk(prices, book, client=None, **options).losses
    revalue = scenarios.revalue
    monkeypatch.setattr(scenarios, "_TOLERANCE", 0)  # every book is then too close a hedge
    monkeypatch.setattr(scenarios, "revalue", lambda *a: events.append("revalue") or revalue(*a))
    with server.connect() as client:
        server.tap.on_request = lambda s, _: events.extend(
            ["request"] if s.request.product.rows else []
        )
        found = finance.value_at_risk(prices, book, client=client, **options).losses
    # Between requests, each batch once. After them the trial, twice, and the four batches again.
    runs = [len([*run]) for event, run in itertools.groupby(events) if event == "revalue"]
    assert runs == [1, 1, 1, 1 + 2 + 4]
    np.testing.assert_allclose(found, wanted, rtol=1e-12)


def test_correlations_are_shrunk_when_assets_outnumber_days(rng, public):
    returns = correlated(rng, 25, 60)
    scaled = returns / np.sqrt(np.mean(returns**2, axis=0))
    pairs = np.einsum("ti,tj->tij", scaled, scaled)[:, ~np.eye(60, dtype=bool)]
    wanted = np.sum(pairs.var(axis=0, ddof=1) / 25) / np.sum(pairs.mean(axis=0) ** 2)
    assert shrinkage(returns) == pytest.approx(wanted)
    assert shrinkage(returns[:, :25]) == 0

    # The sample covariance sees no risk at all in this book.
    prices = priced(returns)
    book = pd.Series(1e6 * np.linalg.svd(returns)[2][-1], prices.columns)
    risk = finance.value_at_risk(prices, book, client=public, window=25, paths=20_000, seed=6)
    sigma = np.sqrt(wanted * np.mean(returns**2, axis=0) @ book**2)
    assert risk.shrinkage == pytest.approx(wanted)
    assert abs(risk.var - Z * sigma) < 3 * risk.var_error


def test_gaps_in_one_leg_do_not_break_a_hedge(rng, public):
    prices = priced(np.repeat(0.01 * rng.standard_normal((40, 1)), 3, axis=1))
    prices.iloc[[0, 7, 8, 40], 0] = prices.iloc[[20], 1] = np.nan
    options = {"client": public, "window": 39, "paths": 4000, "seed": 7, "horizon": 100}
    hedged = finance.value_at_risk(prices, pd.Series({"A000": 1e6, "A001": -1e6}), **options)
    assert hedged.var < 5
    assert hedged.notes == ("4 date(s) lack a price for some position and were skipped.",)
    book = pd.Series({"A000": 1e6, "A001": 1e6})
    remote = finance.value_at_risk(prices, book, **options)
    local = finance.value_at_risk(prices, book, **options | {"client": None})
    known = prices.reset_index(drop=True).dropna()
    daily = np.log(known["A000"]).diff() / np.sqrt(known.index.to_series().diff())
    assert remote.var == pytest.approx(local.var, rel=1e-5)
    assert (
        abs(local.var + 2e6 * np.expm1(-Z * np.sqrt(100 * np.mean(daily**2)))) < 3 * local.var_error
    )


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("workflow", ["var", "backtest", "basket"])
def test_the_server_sees_the_same_whatever_the_book(server, rng, hidden, workflow):
    prices = priced(correlated(rng, 45, 24))
    prices.iloc[10, 1] = np.nan
    books = [{"A000": 1.0}, {"A001": 1e9, "A002": -1e9}, dict.fromkeys(prices.columns, 5.0)]
    views = []
    for strike, book in enumerate(map(pd.Series, books)):
        function, options = {
            "var": (finance.value_at_risk, {"confidence": 0.9}),
            "backtest": (finance.backtest, {"confidence": 0.9, "days": 25}),
            "basket": (finance.basket_options, {"days": 5 + strike, "strikes": range(strike + 1)}),
        }[workflow]
        with server.connect() as client:
            server.tap.record()
            where = Offload(client, public=not hidden)
            function(prices, book, client=where, window=20, paths=200, **options)
        sizes = sorted(seen.values.size for seen in server.tap.seen)
        views.append((sizes, b"".join(seen.values.tobytes() for seen in server.tap.parts)))
    assert views[0][0] == views[1][0] == views[2][0] != []
    assert len({matrix for _, matrix in views}) == (3 if hidden else 1)


def test_a_wrong_answer_stops_the_run(server, prices, book, public):
    server.tap.falsify(lambda rows, _: rows ^ 1)
    with pytest.raises(IntegrityError):
        finance.value_at_risk(prices, book, client=public, window=40, paths=1000)


def test_a_lower_level_is_refused(server, prices, book):
    with server.connect(level=2) as client, pytest.raises(InputError, match="level 3"):
        finance.value_at_risk(prices, book, client=client, window=40)


@pytest.mark.parametrize("hidden", [False, True])
def test_predicted_bytes_and_progress(client, prices, book, hidden):
    class Log(finance.Watcher):
        rows = 0

        def advanced(self, rows):
            self.rows += rows

    where = Offload(client, public=not hidden, watcher=(log := Log()))
    finance.value_at_risk(prices, book, client=where, window=40, paths=1100)
    moved = client.stats.bytes_sent + client.stats.bytes_received
    assert where.predicted_bytes == pytest.approx(moved, rel=0.01)
    assert log.rows == 1100


@pytest.mark.parametrize(
    ("shape", "hidden", "dealt"),
    [((200, 200), False, False), ((4, 8), True, False), ((4, 8), True, True)],
    ids=["lattice", "precomputed", "dealer"],
)
def test_bytes_are_predicted_before_any_are_sent(server, rng, monkeypatch, shape, hidden, dealt):
    # How many pads for later calls arrive from a dealer is a matter of timing.
    monkeypatch.setattr("veilmul.core.pool.PadPool._fetch_ahead", lambda *_: None)
    heard = []

    class Log(finance.Watcher):
        def uploading(self, predicted_bytes):
            heard.append((client.stats.bytes_sent, predicted_bytes))

    with (
        TappedServer() as dealer,
        server.connect(dealer=dealer.address if dealt else None) as client,
    ):
        where = Offload(client, public=not hidden, watcher=Log())
        where.product(rng.standard_normal((64, shape[1])), rng.standard_normal(shape))
        moved = client.stats.bytes_sent + client.stats.bytes_received
    assert heard == [(0, pytest.approx(moved, rel=0.01))]


def test_a_million_paths_run_in_bounded_memory(prices, book, public):
    finance.value_at_risk(prices, book, client=public, window=40, paths=1000)  # loads the kernels
    tracemalloc.start()
    try:
        risk = finance.value_at_risk(prices, book, client=public, window=40, paths=10**6, seed=8)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(risk.losses) == 10**6
    assert peak < 50e6  # the shocks alone would be 320 MB


@pytest.mark.parametrize(
    "options",
    [
        {"confidence": 99},
        {"confidence": float("nan")},
        {"confidence": 0.9999},
        {"horizon": 0},
        {"horizon": 1.5},
        {"window": 3},
        {"paths": 10**9},
        {"seed": -1},
        {"student_t": 2},
    ],
)
def test_bad_arguments_are_refused_before_any_connection(prices, book, options):
    with pytest.raises(InputError):
        finance.value_at_risk(
            prices, book, client=Offload(pytest.fail), **{"window": 40, **options}
        )


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1, 0.5, 0], [0.4, 1, 0], [0, 0, 1]], "'a' and 'b' differs on the two sides"),
        ([[1, 2, 0], [2, 1, 0], [0, 0, 1]], "beyond ±1"),
        ([[1, 0, 0], [0, -1, 0], [0, 0, 1]], "'b' has a negative variance"),
        ([[1, 0.9, 0.9], [0.9, 1, -0.9], [0.9, -0.9, 1]], "not positive semi-definite"),
        ([[1, 0, 0], [0, np.nan, 0], [0, 0, 1]], "'b' lacks a number"),
        (1e6 * np.eye(3), "overflow"),
    ],
)
def test_what_is_no_covariance_is_refused(matrix, message):
    covariance = pd.DataFrame(matrix, [*"abc"], [*"abc"])
    with pytest.raises(InputError, match=message):
        finance.value_at_risk(None, pd.Series({"a": 1}), client=None, covariance=covariance)


def test_a_singular_covariance_with_cash(public):
    covariance = pd.DataFrame(1e-8 * np.outer([1, 2, 0], [1, 2, 0]), [*"abc"], [*"abc"])
    book = pd.Series({"a": 1e4, "b": 1e4, "c": 1e9})
    risk = finance.value_at_risk(None, book, client=public, covariance=covariance, seed=9)
    assert abs(risk.var - 3 * Z) < 3 * risk.var_error
    assert risk.contributions.at["c", "var"] == 0


def test_kupiecs_test():
    for exceptions in (0, 3, 9, 250):
        chances = stats.binom.logpmf(exceptions, 250, [exceptions / 250, 0.01])
        ratio = 2 * (chances[0] - chances[1])
        assert finance.kupiec_test(exceptions, 250, 0.99) == pytest.approx(
            (ratio, stats.chi2.sf(ratio, 1))
        )


@pytest.mark.parametrize("assets", [3, 30])
def test_a_backtest_knows_only_the_past(rng, public, assets):
    returns = correlated(rng, 50, assets, size=1e-4)
    returns[35:] = -30 * np.abs(returns[35:])
    prices = priced(returns)
    book = pd.Series(1e6, prices.columns)
    test = finance.backtest(prices, book, client=public, window=20, days=30, paths=30_000, seed=1)
    wanted = []
    for day in range(20, 50):
        window = returns[day - 20 : day]
        covariance, shrunk = window.T @ window / 20, shrinkage(window)
        wanted.append(
            1e6 * Z * np.sqrt((1 - shrunk) * covariance.sum() + shrunk * covariance.trace())
        )
    np.testing.assert_allclose(test.days["var"], wanted, rtol=0.04)
    np.testing.assert_allclose(test.days["loss"], -prices.pct_change().iloc[21:] @ book)
    assert test.days.at[prices.index[36], "exception"]
    assert test.exceptions == (test.days["loss"] > test.days["var"]).sum()


def test_a_backtest_tells_a_right_model_from_a_wrong_one(rng):
    returns = correlated(rng, 3500, 2)
    growing = returns * np.geomspace(1e-3, 3, 3500)[:, None]
    book, options = (
        pd.Series({"A000": 1.0, "A001": 1.0}),
        {"days": 3000, "paths": 4000},
    )
    right, wrong = (
        finance.backtest(priced(r), book, client=None, seed=1, **options)
        for r in (returns, growing)
    )
    assert right.p_value > 0.05
    assert wrong.p_value < 1e-6


def black(forward, strike, deviation):
    d = np.log(forward / strike) / deviation + deviation / 2
    return forward * stats.norm.cdf(d) - strike * stats.norm.cdf(d - deviation)


def test_an_option_on_one_asset_is_black_scholes(prices, public):
    strikes = np.array([85, 100, 120])
    table = finance.basket_options(
        prices, pd.Series({"A001": 100}), client=public, days=126, strikes=strikes, rate=0.05,
        dividend_yield=0.01, window=40, paths=50_000, seed=1,
    )  # fmt: skip
    forward, discount = 100 * np.exp(0.02), np.exp(-0.025)
    calls = discount * black(forward, strikes, np.sqrt(126 * sample_covariance(prices).iat[1, 1]))
    assert (np.abs(table["call"] - calls) < 3 * table["error"]).all()
    assert (table["error"] < 0.02).all()
    np.testing.assert_allclose(table["call"] - table["put"], discount * (forward - strikes))


def test_an_option_on_a_spread_is_margrabes(prices, public):
    spread = pd.Series({"A000": 100, "A003": -95})
    table = finance.basket_options(
        prices,
        spread,
        client=public,
        days=252,
        strikes=0,
        rate=0.03,
        window=40,
        paths=50_000,
        seed=2,
    )
    ratio = np.sign(spread)
    variance = ratio @ sample_covariance(prices).loc[spread.index, spread.index] @ ratio
    call, _, error = table.loc[0]
    assert abs(call - black(100, 95, np.sqrt(252 * variance))) < 3 * error < 0.01 * call
