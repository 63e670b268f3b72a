"""The piecewise-linear market model, against a plain loop."""

import numpy as np
import pandas as pd
import pytest

from veilmul import InputError, finance
from veilmul.finance import MarketModel, Offload

MODEL = """\
regime,from,market,offset,stocks,bonds
bull,0,stocks,-0.5,1.1,0.1
bull,,bonds,-0.2,0,0.9
bear,,Bonds,0.2,0.1,0.8
bear,,stocks,0.5,1.2,0
"""


def step(model, state):
    regime = sum(state.mean() >= threshold for threshold in model.thresholds)
    return model.matrices[regime] @ state + model.offsets[regime]


def one_market(slope, offsets):
    matrices = np.full((2, 1, 1), slope)
    return MarketModel(
        pd.Index(["x"]), pd.Index(["low", "high"]), np.zeros(1), matrices, np.c_[offsets]
    )


def test_every_step_matches_numpy(server):
    model = finance.linked_markets(6)
    with server.connect() as client:
        run = finance.simulate_market(
            model, client=client, steps=30, starts=8, seed=1, compare=True
        )
    states = run.states.to_numpy().reshape(8, 31, 6)
    stepped = np.array([[step(model, state) for state in path[:-1]] for path in states])
    errors = np.abs(states[:, 1:] - stepped).max(axis=(0, 2))
    assert 0 < errors.max() < 1e-8
    np.testing.assert_allclose(run.comparison["step_error"], errors, atol=1e-14)
    assert run.comparison["drift"].max() < 1e-6
    assert set(run.regimes) == set(model.regimes)
    assert (run.regimes[run.states.mean(axis=1) >= 1] == "bubble").all()


def test_the_server_sees_the_same_in_any_regime_and_after_an_escape(server):
    model, views, runs = one_market(1e3, [0.0, 0.0]), [], []
    for start in ([0, 0, 0], [-1e-30, 1e-30, 1], [1e3, 1e5, 1e7]):
        with server.connect() as client:
            server.tap.record()
            starts = pd.DataFrame({"X": start})
            runs.append(finance.simulate_market(model, client=client, steps=8, starts=starts))
        views.append([seen.values.size for seen in server.tap.seen])
    assert views[0] == views[1] == views[2] != []
    last = runs[1].states.xs(8, level="step")["x"]
    np.testing.assert_allclose(last, [-1e-6, 1e-6, np.nan], rtol=1e-6)
    assert runs[1].regimes.xs(8, level="step").cat.codes.tolist() == [0, 1, -1]


def test_a_group_of_markets_may_die_away(server, rng):
    groups = np.kron(np.eye(2), rng.normal(0, 0.05, (40, 40)))
    offsets = np.repeat([[1.0, 0.0]], 40, axis=1)
    model = MarketModel(pd.RangeIndex(80), pd.Index(["only"]), np.zeros(0), groups[None], offsets)
    with server.connect() as client:
        where = Offload(client, public=True)
        run = finance.simulate_market(model, client=where, steps=40, seed=1, compare=True)
    assert run.comparison["drift"].max() < 1e-8


def test_the_bifurcation_finds_a_known_cycle(server):
    # x′ = g·x − sign(x) settles on ±1/(1 + g), and escapes for a large g.
    with server.connect() as client:
        table = finance.bifurcation(
            one_market(1.0, [1.0, -1.0]), [0, 0.25, 0.5, 9], client=Offload(client, public=True),
            settle=40, steps=4, seed=1,
        )  # fmt: skip
    np.testing.assert_allclose(table.max(axis=1), [1, 0.8, 2 / 3, np.nan], rtol=1e-6)
    np.testing.assert_allclose(table.min(axis=1), -table.max(axis=1), rtol=1e-6)


def test_a_model_from_a_file(tmp_path):
    (tmp_path / "m.csv").write_text(MODEL)
    model = finance.read_market_model(tmp_path / "m.csv")
    assert ([*model.regimes], [*model.markets]) == (["bear", "bull"], ["stocks", "bonds"])
    assert model.thresholds.tolist() == [0]
    assert model.matrices.tolist() == [[[1.2, 0], [0.1, 0.8]], [[1.1, 0.1], [0, 0.9]]]
    assert model.offsets.tolist() == [[0.5, 0.2], [-0.5, -0.2]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bear,,Bonds,0.2,0.1,0.8\n", "", "row 4: regime 'bear' must have one row for each market"),
        ("bull,0,", "bull,,", "needs one 'from' value of its own"),
        ("bull,,", "bull,1,", "row 2: regime 'bull' needs one 'from' value"),
        ("bear,,", "bear,-1,", "leave 'from' empty for the lowest regime"),
        ("1.2,0", "1.2,", "row 5: 'bear / stocks' lacks a number"),
        ("stocks,bonds", "stocks,gold", "no column is named 'Bonds'"),
    ],
)
def test_a_faulty_model_is_refused(tmp_path, old, new, message):
    (tmp_path / "m.csv").write_text(MODEL.replace(old, new))
    with pytest.raises(InputError, match=message):
        finance.read_market_model(tmp_path / "m.csv")


def test_a_run_that_would_not_fit_is_refused():
    with pytest.raises(InputError, match="at most 50,000,000"):
        finance.simulate_market(finance.linked_markets(), client=None, steps=10**6, starts=1000)
