"""Results equal a big-integer reference, bit for bit."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import harness, reference
from support.harness import TappedServer, gaussian, shared_engine
from veilmul_common.protocol import balance
from veilmul_common.protocol.params import RING_DEGREE as N
from veilmul_server.engine.limbs import FLOAT64, LimbEngine

MODES = [*harness.MODES, (2, "dealer"), (3, "dealer")]


@pytest.fixture(scope="module")
def dealer():
    with TappedServer() as dealer:
        yield dealer


@pytest.fixture
def check(server, dealer):
    def check(w, batches, level, pads, precision="standard"):
        factors = balance.column_factors(w)
        with server.connect(level=level, dealer=dealer.address) as client:
            matrix = client.upload(w, pads=pads, precision=precision)
            for x in batches:
                wanted = reference.product(w, x, factors, high=precision == "high")
                np.testing.assert_array_equal(matrix(x), wanted, strict=True)

    return check


def slow_if(condition):
    return [pytest.mark.slow] if condition else []


def away_from_zero(rng, *shape):
    """Narrow matrices recompute outputs whose every term is tiny, which this data never has."""
    return rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape)


SIZES = [1, N - 1, N, N + 1, 2 * N + 1]


@pytest.mark.parametrize(("level", "pads"), MODES)
def test_row_counts_around_the_ring_degree(check, rng, level, pads):
    check(away_from_zero(rng, 3, 5), [away_from_zero(rng, n, 5) for n in SIZES], level, pads)


@pytest.mark.parametrize(
    ("level", "pads", "size"),
    [
        pytest.param(*mode, size, marks=slow_if(mode == (3, "lattice") and size not in (1, N + 1)))
        for mode in MODES
        for size in SIZES
    ],
)
def test_output_counts_around_the_ring_degree(check, rng, level, pads, size):
    check(away_from_zero(rng, size, 5), [away_from_zero(rng, 3, 5)], level, pads)


@pytest.mark.parametrize(
    ("level", "pads", "size"),
    [
        # A hidden matrix's hint is a product of 4096 × 4096 × inputs full words.
        pytest.param(*mode, size, marks=slow_if(mode == (3, "lattice") and size > 1))
        for mode in MODES
        for size in SIZES
    ],
)
def test_input_counts_around_the_ring_degree(check, rng, level, pads, size):
    check(away_from_zero(rng, 3, size), [away_from_zero(rng, 2, size)], level, pads)


@pytest.mark.parametrize(("level", "pads"), MODES)
@pytest.mark.parametrize("precision", ["standard", "high"])
def test_extreme_rows(check, rng, level, pads, precision):
    """Equal values of one sign give the largest product that fixed point must hold."""
    w = np.vstack([np.ones(100), -np.ones(100), rng.standard_normal((3, 100)), np.zeros(100)])
    scales = np.array([1e-30, 1, 1e30, 0])[:, None]
    x = np.vstack([scales * np.ones(100), scales * rng.standard_normal((4, 100))])
    check(w, [x], level, pads, precision)


@settings(max_examples=30)
@given(
    mode=st.sampled_from(MODES),
    precision=st.sampled_from(["standard", "high"]),
    shape=st.tuples(st.integers(1, 40), st.integers(33, 90), st.integers(1, 20)),
    spread=st.integers(0, 40),
    seed=st.integers(0, 2**32),
)
def test_any_shape_and_scale(check, mode, precision, shape, spread, seed):
    rng = np.random.default_rng(seed)
    outputs, inputs, rows = shape
    units = 10.0 ** rng.uniform(-spread, spread, inputs)
    w = rng.standard_normal((outputs, inputs)) * 10.0 ** rng.uniform(-spread, spread, (outputs, 1))
    x = rng.standard_normal((rows, inputs)) * 10.0 ** rng.uniform(-spread, spread, (rows, 1))
    check(w / units, [x * units], *mode, precision)


def test_same_bits_at_every_level_on_any_engine_in_any_batch_and_layout(server, dealer, rng):
    w, x = gaussian(rng, 50, 70), rng.standard_normal((33, 70))
    results = []
    with TappedServer(LimbEngine(shared_engine()._device, FLOAT64)) as other:
        for host, (level, pads) in itertools.product((server, other), MODES):
            with host.connect(level=level, dealer=dealer.address) as client:
                matrix = client.upload(w if host is server else np.asfortranarray(w), pads=pads)
                results.append(matrix(x))
                results.append(np.array([matrix(row) for row in np.asfortranarray(x)]))
    assert len({result.tobytes() for result in results}) == 1


def test_a_hidden_matrix_has_the_same_bits_on_every_upload_and_under_every_key(server, rng):
    w, x = rng.standard_normal((20, 70)), rng.standard_normal((9, 70))
    with server.connect() as client, server.connect(key=bytes(32)) as other:
        matrix = client.upload(w)
        first = matrix(x)
        server.store.expire(0)
        assert np.array_equal(matrix(x[::-1])[::-1], first)
        assert np.array_equal(client.upload(w)(x), first)
        assert np.array_equal(other.upload(w)(x), first)


@pytest.mark.parametrize("level", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_matrices_of_many_widths_share_the_public_polynomials(server, rng, level):
    with server.connect(level=level) as client, server.connect(level=0) as plain:
        kept = []
        for inputs in (20, 75, 9, 200, 76):
            w, x = rng.standard_normal((3, inputs)), rng.standard_normal((20, inputs))
            kept = [*kept[-1:], (client.upload(w, pads="lattice"), x, plain.upload(w)(x))]
            assert all(np.array_equal(matrix(x), wanted) for matrix, x, wanted in kept)
