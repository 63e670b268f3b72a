"""Factor exposures and vector autoregressions, against statsmodels."""

import contextlib

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from veilmul import InputError, finance


@pytest.fixture
def client(server):
    with server.connect() as client:
        yield client


def dated(values, prefix):
    names = [f"{prefix}{number}" for number in range(values.shape[1])]
    return pd.DataFrame(values, pd.bdate_range("2020-01-01", periods=len(values)), names)


def persistent(rng, days, count):
    weights = 0.4 * np.eye(count) + 0.2 * rng.standard_normal((count, count)) / np.sqrt(count)
    values = rng.standard_normal((days, count)) + 0.1
    for day in range(1, days):
        values[day] += values[day - 1] @ weights
    return dated(values * np.geomspace(1e-4, 1e-2, count), "s")


def test_exposures_match_statsmodels(rng, client):
    x = dated(rng.standard_normal((200, 3)) * [0.01, 1e-4, 0.03], "f")
    noise = 0.01 * rng.standard_normal((200, 40))
    noise[:, 0] *= 1e-5  # all but explained
    y = dated(x.to_numpy() @ rng.standard_normal((3, 40)) + noise + 0.001, "s")
    data, factors = np.exp(y.cumsum()), np.exp(x.cumsum())
    data.iloc[:180, 1] = data.iloc[50:, 2] = data.iloc[[9, 70], 3] = data.iloc[5:, 4] = np.nan
    found = finance.factor_exposures(data.iloc[::-1], factors.iloc[3:], client=client)
    assert client.stats.rows == 40
    assert found.notes == ("Left out, with too little history: s4.",)
    assert len(found.betas) == 39
    returns = np.log(data).diff().iloc[4:]
    for name, fit in found.fit.iterrows():
        wanted = sm.OLS(returns[name], sm.add_constant(x.iloc[4:]), missing="drop").fit()
        coefficients = np.array([fit["alpha"], *found.betas.loc[name]])
        assert (np.abs(coefficients - wanted.params) < 1e-5 * wanted.bse).all()
        np.testing.assert_allclose(
            [fit["alpha_error"], *found.errors.loc[name]], wanted.bse, rtol=1e-5
        )
        assert (fit["days"], fit["r_squared"]) == pytest.approx(
            (wanted.nobs, wanted.rsquared), abs=1e-6
        )


def test_exposures_that_cannot_be_found_are_refused(rng):
    y, x = dated(rng.standard_normal((60, 2)), "s"), dated(rng.standard_normal((60, 2)), "f")
    for data, factors, options, message in [
        (y, x.assign(sum=x["f0"] + x["f1"]), {}, "'sum' is constant, or a combination"),
        (y, x.assign(flat=1.0), {}, "'flat' is constant"),
        (y, x.iloc[:5], {}, "too little history: 5 days are shared"),
        (y, x.assign(ended=x["f0"][:5]), {}, "5 days are shared .* 'ended' lacks 55"),
        (y, x, {"window": 61}, "61 are needed"),
        (y, x, {"series": ["S0", "s9"]}, "no series 's9'"),
        (y.assign(new=np.nan), x, {"series": ["s0", "new"]}, "too little history: 'new'"),
    ]:
        with pytest.raises(InputError, match=message):
            finance.factor_exposures(data, factors, client=None, returns=True, **options)


@pytest.mark.parametrize(("count", "lags", "twin"), [(12, 1, False), (5, 3, False), (4, 2, True)])
def test_forecasts_match_statsmodels(rng, client, count, lags, twin):
    y = persistent(rng, 200, count)
    if twin:
        y["s1"] = y["s0"] + 1e-3 * y["s1"] * y["s0"].std() / y["s1"].std()
    found = finance.forecast(np.exp(y.cumsum()), client=client, lags=lags, steps=4, confidence=0.9)
    wanted = sm.tsa.VAR(y.to_numpy()[1:]).fit(lags)
    bands = wanted.forecast_interval(y.to_numpy()[-lags:], 4, alpha=0.1)
    for ours, theirs in zip((found.mean, found.lower, found.upper), bands, strict=True):
        assert (np.abs(ours - theirs) < 1e-5 * y.std()).all(axis=None)
    coefficients = np.vstack([found.intercepts, found.coefficients])
    assert (np.abs(coefficients - wanted.params) < 1e-4 * wanted.stderr).all()


def test_a_forecast_makes_the_same_requests_whether_or_not_a_model_fits(rng, server, client):
    y, seen = persistent(rng, 80, 4), []
    nearly = y["s0"] + 1e-3 * y["s1"] * y["s0"].std() / y["s1"].std()
    for last in (y["s3"], nearly, 2 * y["s1"]):
        server.tap.record()
        with contextlib.suppress(InputError):
            finance.forecast(y.assign(s3=last), client=client, returns=True)
        seen.append([len(request.message) for request in server.tap.seen])
    assert len(seen[0]) > 20
    assert seen[0] == seen[1] == seen[2]


def test_a_forecast_says_what_it_left_out(rng):
    y = persistent(rng, 120, 4).assign(peg=1.0)
    y.iloc[80:, 0] = y.iloc[:20, 1] = np.nan
    found = finance.forecast(y, client=None, returns=True)
    assert found.notes == (
        "Left out, with no recent values: s0.",
        "'s1' starts on 2020-01-29, so the fit does too.",
        "Left out, with no variation: peg.",
    )
    wanted = sm.tsa.VAR(y.to_numpy()[20:, 1:4]).fit(1).forecast(y.to_numpy()[-1:, 1:4], 10)
    np.testing.assert_allclose(found.mean, wanted, rtol=1e-8)


def test_forecasts_that_cannot_be_made_are_refused(rng):
    y = persistent(rng, 60, 3)
    for data, options, message in [
        (y.assign(copy=2 * y["s1"]), {}, "'copy' follows exactly"),
        (y, {"lags": 15}, "3 series with 15 lag.* need 71 complete days"),
        (y, {"window": 100}, "the window is 100"),
        (y.assign(peg=1.0), {"series": ["s0", "peg"]}, "no variation: 'peg'"),
        (y, {"returns": False}, "a price must be above zero"),
    ]:
        with pytest.raises(InputError, match=message):
            finance.forecast(data, client=None, **{"returns": True, **options})
