"""Results equal a big-integer reference, bit for bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import reference
from support.harness import MODES, TappedServer, shared_engine
from veilmul.core import upload
from veilmul_common.protocol.params import RING_DEGREE as N
from veilmul_server.engine.limbs import FLOAT64, LimbEngine


@pytest.fixture
def check(server, monkeypatch):
    uploads, encode_matrix = [], upload.encode_matrix

    def spy(*arguments, **options):
        codec, integers = encode_matrix(*arguments, **options)
        uploads.append((codec.factors, list(integers)))
        return codec, integers

    monkeypatch.setattr(upload, "encode_matrix", spy)

    def check(w, batches, level, pads, precision="standard"):
        with server.connect(level=level) as client:
            matrix = client.upload(w, pads=pads, precision=precision)
            factors, integers = uploads.pop()
            noisy = integers if level == 3 else None
            for x in batches:
                wanted = reference.product(w, x, factors, high=precision == "high", noisy=noisy)
                np.testing.assert_array_equal(matrix(x), wanted, strict=True)

    return check


def away_from_zero(rng, *shape):
    """Narrow matrices recompute outputs whose every term is tiny, which this data never has."""
    return rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape)


SIZES = [1, N - 1, N, N + 1, 2 * N + 1]


@pytest.mark.parametrize(("level", "pads"), MODES)
def test_row_counts_around_the_ring_degree(check, rng, level, pads):
    check(away_from_zero(rng, 3, 5), [away_from_zero(rng, n, 5) for n in SIZES], level, pads)


@pytest.mark.parametrize(("level", "pads"), MODES)
@pytest.mark.parametrize("size", SIZES)
def test_output_counts_around_the_ring_degree(check, rng, level, pads, size):
    check(away_from_zero(rng, size, 5), [away_from_zero(rng, 3, 5)], level, pads)


@pytest.mark.parametrize(
    ("level", "pads", "size"),
    [
        # A hidden matrix's hint is a product of 4096 × 4096 × inputs full words.
        pytest.param(*mode, size, marks=[pytest.mark.slow] * (mode == (3, "lattice") and size > 1))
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


def test_same_bits_at_levels_0_to_2_on_any_engine_in_any_batch_and_layout(server, rng):
    w, x = rng.standard_normal((50, 70)), rng.standard_normal((33, 70))
    results = []
    with TappedServer(LimbEngine(shared_engine()._device, FLOAT64)) as other:
        for host in (server, other):
            for level, pads in MODES[:4]:
                with host.connect(level=level) as client:
                    results.append(client.upload(w, pads=pads)(x))
                    matrix = client.upload(np.asfortranarray(w), pads=pads)
                    results.append(np.array([matrix(row) for row in np.asfortranarray(x)]))
    assert len({result.tobytes() for result in results}) == 1


def test_a_hidden_matrix_keeps_its_bits_for_the_life_of_the_upload(server, rng):
    w, x = rng.standard_normal((20, 70)), rng.standard_normal((9, 70))
    with server.connect() as client:
        matrix = client.upload(w)
        first = matrix(x)
        server.store.expire(0)
        assert np.array_equal(matrix(x[::-1])[::-1], first)
        assert not np.array_equal(client.upload(w)(x), first)


def test_matrices_of_many_widths_share_the_public_polynomials(server, rng):
    with server.connect(level=2) as client, server.connect(level=0) as plain:
        kept = []
        for inputs in (20, 75, 9, 200, 76):
            w, x = rng.standard_normal((3, inputs)), rng.standard_normal((20, inputs))
            kept = [*kept[-1:], (client.upload(w, pads="lattice"), x, plain.upload(w)(x))]
            assert all(np.array_equal(matrix(x), wanted) for matrix, x, wanted in kept)
