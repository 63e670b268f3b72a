"""Large results share memory with earlier ones, but never with one that is still in use."""

import tracemalloc

import numpy as np
import pytest
import torch

from support.harness import gaussian, relative_error

ROWS, OUTPUTS = 2048, 1024  # 8 MiB of float32, the smallest that is kept


@pytest.fixture
def w(rng):
    return gaussian(rng, OUTPUTS, 8)


@pytest.fixture
def x(rng):
    return gaussian(rng, ROWS, 8)


@pytest.fixture
def traced():
    tracemalloc.start()
    yield lambda: sum(
        trace.size
        for trace in tracemalloc.take_snapshot().traces
        if trace.traceback[0].filename.endswith("veilmul/core/results.py") and trace.size > 1 << 20
    )
    tracemalloc.stop()


def test_a_dropped_result_holds_the_next(server, w, x, traced):
    with server.connect(level=0) as client:
        matrix = client.upload(w)
        address = matrix(x).ctypes.data
        assert traced() == 4 * ROWS * OUTPUTS
        y = matrix(-x)
        assert y.ctypes.data == address
        assert traced() == y.nbytes
        assert relative_error(y, -x @ w.T) < 1e-4


@pytest.mark.parametrize(
    "keep",
    [
        lambda y: y,
        lambda y: y[5:7].T,
        lambda y: y.base,
        lambda y: y.base.base,
        memoryview,
        torch.from_numpy,
        np.from_dlpack,
        np.lib.stride_tricks.as_strided,
    ],
)
def test_a_result_that_anything_refers_to_is_left_alone(server, w, x, keep):
    with server.connect(level=0) as client:
        matrix = client.upload(w)
        kept = keep(matrix(x))
        before = np.asarray(kept).copy()
        matrix(-x)
        assert np.array_equal(np.asarray(kept), before)


def test_a_kept_result_gives_way_to_one_of_another_size(server, w, x, traced):
    with server.connect(level=0) as client:
        matrix = client.upload(w)
        matrix(x)
        y = matrix(x.astype(np.float64))
        assert traced() == y.nbytes


def test_no_more_than_an_eighth_of_the_memory_limit_is_kept(server, w, x, traced):
    with server.connect(level=0, memory="63 MiB") as client:
        client.upload(w)(x)
        assert traced() == 0


def test_a_closed_client_keeps_nothing(server, w, x, traced):
    with server.connect(level=0) as client:
        matrix = client.upload(w)
        y = matrix(x)
        matrix(x)
    assert traced() == y.nbytes
    del y
    assert traced() == 0
