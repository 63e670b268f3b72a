"""Error against float64, and outputs that fixed point would lose."""

import numpy as np
import pytest

import veilmul
from support.harness import gaussian, relative_error
from veilmul.accuracy.resolution import LossWatch, Resolution
from veilmul.secret.encoding import encode_matrix

MIXED = np.array([1e9, 0.03, -2.5e6])


@pytest.mark.parametrize(
    ("level", "precision", "limit"),
    [(2, "standard", 1e-4), (3, "standard", 1e-4), (2, "high", 1e-8), (3, "high", 1e-8)],
)
def test_error_at_width_4096_is_small_and_unbiased(server, rng, level, precision, limit):
    w, x = rng.standard_normal((512, 4096)), rng.standard_normal((64, 4096))
    wanted = x @ w.T
    with server.connect(level=level) as client:
        found = client.upload(w, pads="precomputed", precision=precision)(x)
    assert relative_error(found, wanted) < limit
    error = (found - wanted).ravel()
    for lean in (error, error * np.sign(wanted).ravel()):  # neither shifted nor shrunk
        assert abs(lean.mean()) < 5.5 * error.std() / np.sqrt(error.size)


@pytest.mark.parametrize("level", [2, 3])
def test_mixed_units_keep_their_accuracy_when_weights_match(server, rng, level):
    units = np.tile(MIXED, 20)
    w, x = gaussian(rng, 40, 60) / np.abs(units), gaussian(rng, 30, 60) * units
    with server.connect(level=level) as client:
        assert relative_error(client.upload(w, precision="standard")(x), x @ w.T) < 1e-4


def test_one_row_in_large_units_does_not_cost_the_others_their_accuracy(server, rng):
    w, x = rng.standard_normal((200, 1000)), rng.standard_normal((20, 1000))
    w[0] *= 1e20
    with server.connect(level=2) as client:
        found = client.upload(w, precision="standard")(x)
    assert relative_error(found[:, 1:], x @ w[1:].T) < 6e-5


def test_a_feature_with_no_weights_does_not_use_up_precision(server, rng):
    w, x = rng.standard_normal((10, 50)), rng.standard_normal((20, 50))
    w[:, 0], x[:, 0] = 0, 1e200
    with server.connect(level=2) as client:
        assert relative_error(client.upload(w, precision="standard")(x), x @ w.T) < 3e-5


@pytest.mark.parametrize("size", [1e-305, 1e-250, 1e250])
def test_rows_near_the_ends_of_float64(server, rng, size):
    w, x = rng.standard_normal((10, 50)), rng.standard_normal((4, 50))
    with server.connect(level=2) as client:
        assert relative_error(client.upload(w)(x * size) / size, x @ w.T) < 1e-8
        assert relative_error(client.upload(w * size)(x) / size, x @ w.T) < 1e-8


@pytest.mark.parametrize("level", [0, 2, 3])
@pytest.mark.parametrize("precision", ["standard", "high"])
@pytest.mark.parametrize("x", [MIXED, [1, 1, 1e-5], [[1, 1, 1], [1e4, 1, 0.01], [0, 1e30, 1e-30]]])
def test_an_identity_matrix_gets_mixed_units_right(server, level, precision, x):
    with server.connect(level=level) as client:
        np.testing.assert_allclose(client.upload(np.eye(3), precision=precision)(x), x, rtol=5e-3)


def test_a_diagonal_in_mixed_units_gets_ordinary_inputs_right(server, rng):
    w, x = np.diag(MIXED).astype(np.float32), gaussian(rng, 100, 3)
    with server.connect() as client:
        np.testing.assert_allclose(client.upload(w)(x), x @ w.T, rtol=5e-3)


def two_blocks(rng):
    w = gaussian(rng, 80, 100)
    w[:40, 50:] = w[40:, :50] = 0
    return w, np.repeat([1e9, 0.03], 50)


def one_zero(rng):
    w = gaussian(rng, 80, 100)
    w[41, 7] = 0
    return w, np.where(np.arange(100) == 7, 1e9, 0.03)


def nearly_identity(rng):
    w = np.eye(100, dtype=np.float32) + 1e-12 * gaussian(rng, 100, 100)
    return w, np.where(np.arange(100) == 7, 1e-7, 1.0)


@pytest.mark.parametrize("level", [2, 3])
@pytest.mark.parametrize(
    ("case", "rows"), [(two_blocks, 1), (two_blocks, 50), (one_zero, 1), (nearly_identity, 50)]
)
def test_a_lost_output_raises_and_input_scale_cures_it(server, rng, level, case, rows):
    w, units = case(rng)
    x = gaussian(rng, rows, 100) * units
    with server.connect(level=level) as client:
        with pytest.raises(veilmul.InputError, match=r"features such as \d+ .* input_scale="):
            client.upload(w)(x)
        found = client.upload(w, input_scale=units)(x)
    natural_size = np.sqrt(x**2 @ w.T.astype(np.float64) ** 2).mean(axis=0)
    assert (np.abs(found - x @ w.T) < 1e-3 * natural_size).all()


def test_one_mixed_row_among_ordinary_ones_is_noticed(server, rng):
    w, units = two_blocks(rng)
    x = gaussian(rng, 500, 100)
    x[321] *= units
    with server.connect(level=2) as client, pytest.raises(veilmul.InputError, match="row 321"):
        client.upload(w)(x)


def activations(rng, rows, width):
    """Gaussian, ReLU, GELU, one-hot, heavy-tailed, and with a language model's outlier."""
    x = gaussian(rng, rows, width)
    gelu = x * 2 / (1 + np.exp(-1.702 * (x * 2 - 1)))
    one_hot = np.eye(width, dtype=np.float32)[rng.integers(width, size=rows)]
    outlier = x * np.where(np.arange(width) == 5, 100, 1)
    return x, np.maximum(x - 1, 0), gelu, one_hot, rng.standard_t(3, x.shape), outlier


@pytest.mark.parametrize("level", [2, 3])
def test_no_false_alarm(server, rng, level):
    dense = gaussian(rng, 256, 256)
    matrices = [dense, np.eye(256), np.tril(dense), dense * (rng.random(dense.shape) < 0.2)]
    with server.connect(level=level) as client:
        for w in matrices:
            matrix = client.upload(w, precision="standard")
            for x in activations(rng, 256, 256):
                assert relative_error(matrix(x), x @ w.T) < 1e-3
                assert relative_error(matrix(x[0]), w @ x[0]) < 1e-3
        w, x = nearly_identity(rng)[0], gaussian(rng, 2048, 100)
        assert relative_error(client.upload(w)(x), x) < 1e-3
        softmax = np.exp(30 * gaussian(rng, 64, 256).astype(np.float64))
        assert relative_error(client.upload(dense)(softmax), softmax @ dense.T) < 1e-3


@pytest.mark.parametrize("kept", [0.2, 0.6, 0.99])
def test_the_shortcuts_miss_no_output_that_reads_only_quiet_features(rng, kept):
    w = gaussian(rng, 70, 200) * (rng.random((70, 200)) < kept)
    codec, _ = encode_matrix(w, np.ones(200), high=False)
    resolution = Resolution(w, codec)
    reads = np.unpackbits(resolution.reads.view(np.uint8), axis=1, bitorder="little")[:, :200]
    # Each row is loud in just the gaps of one output, or in a few other features as well.
    loud = ~reads[rng.integers(len(reads), size=300)].astype(bool) | (
        rng.random((300, 200)) < 0.003
    )
    x = np.where(loud, 1.0, 1e-9)
    watch = LossWatch(resolution)
    watch.inspect(0, x, codec.encode(x)[1].main, np.zeros((300, 70)))
    expected = ((loud @ reads.T.astype(int)) == 0).sum(axis=0)
    assert 100 < expected.sum() < expected.size * 300
    assert watch._losses[:, 0].tolist() == expected.tolist()
