"""The server's exact products, on every device at hand."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.harness import MODES, TappedServer, gaussian, relative_error
from support.rig import ROOT, run
from veilmul import VeilmulError
from veilmul_server.engine import selftest
from veilmul_server.engine.limbs import FLOAT64, INT8, LimbEngine, LimbProduct

CPU = torch.device("cpu")
needs_gpu = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def with_cuda_rules(a, b):
    """What `torch._int_mm` demands on CUDA, so that the padding is tested without a GPU."""
    assert len(a) > 16
    assert a.shape[1] % 8 == len(b) % 8 == 0
    assert a.is_contiguous()
    assert b.is_contiguous()
    return (a.double() @ b.double().T).long().int()


def fused_engine(device="cuda"):
    from veilmul_server.engine.fused import FusedEngine

    return FusedEngine(torch.device(device))


ENGINES = {
    "chosen": lambda: selftest.choose_engine("cpu"),
    "float64": lambda: LimbEngine(CPU, FLOAT64),
    "gpu rules": lambda: LimbEngine(CPU, LimbProduct("int8", torch.int8, with_cuda_rules), 32),
    "cuda fused": fused_engine,
    "cuda int8": lambda: LimbEngine(torch.device("cuda"), INT8),
    "cuda float64": lambda: LimbEngine(torch.device("cuda"), FLOAT64),
}
# Triton reads this as it is imported, so the interpreter needs a process of its own.
if os.environ.get("TRITON_INTERPRET"):
    ENGINES["interpreted"] = lambda: fused_engine("cpu")


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=needs_gpu * name.startswith("cuda")) for name in ENGINES],
)
def engine(request):
    return ENGINES[request.param]()


@pytest.fixture(params=["limbs only", "tiny products direct"])
def route(request, monkeypatch):
    if request.param == "limbs only":
        monkeypatch.setattr("veilmul_server.engine.limbs._TINY_PRODUCT", 0)


def low_bytes(integers, width):
    return np.ascontiguousarray(integers[..., None].view(np.uint8)[..., :width])


def assert_exact(engine, matrix, value_bytes, words, word_bytes, reply_bytes):
    operand = engine.load(low_bytes(matrix, value_bytes))
    found = engine.multiply(operand, low_bytes(words, word_bytes), reply_bytes)
    wanted = low_bytes(words @ matrix.view(np.uint64).T, word_bytes)[..., -reply_bytes:]
    np.testing.assert_array_equal(found, wanted)


@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 70), st.integers(1, 40)),
    bits=st.integers(1, 64),
    words=st.sampled_from([(5, 5), (8, 6), (8, 8)]),
    seed=st.integers(0, 2**32),
)
def test_any_shape_and_magnitude(engine, route, shape, bits, words, seed):
    rng = np.random.default_rng(seed)
    outputs, inputs, rows = shape
    matrix = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (outputs, inputs))
    values = rng.integers(0, 2**64, (rows, inputs), np.uint64)
    assert_exact(engine, matrix, -(-bits // 8), values, *words)


@pytest.mark.parametrize("rows", [2, 3, 16, 17, 300])
@pytest.mark.parametrize(("bits", "word_bytes"), [(15, 8), (20, 5), (64, 8)])
def test_shapes_that_span_several_tiles(engine, rng, rows, bits, word_bytes):
    matrix = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (530, 1100))
    values = rng.integers(0, 2**64, (rows, 1100), np.uint64)
    assert_exact(engine, matrix, -(-bits // 8), values, word_bytes, word_bytes)


@pytest.mark.parametrize("value", [127, 128, -128, -129, 32639, 32640, -32896, -32897, 2**23 - 1])
def test_values_at_the_edge_of_a_limb(engine, route, rng, value):
    words = rng.integers(0, 2**64, (2, 3), np.uint64)
    assert_exact(engine, np.array([[value, 1, -1]]), 3, words, 8, 8)


def test_the_largest_limbs_past_the_width_at_which_int32_wraps(engine):
    limbs = np.array([0x7F7F7F7F7F7F7F7F, 0x7F7F7F7F7F7F7F80, 2**64 - 1, 0], np.uint64)
    both = np.repeat(limbs[:, None], 131_072 + 8, axis=1)
    assert_exact(engine, both.view(np.int64), 8, both, 8, 8)


def numbers(raw):
    return np.array([[int.from_bytes(word, "little") for word in row] for row in raw], object)


def assert_exact_on_wide_words(engine, matrix, values, reply_bytes=11):
    found = engine.multiply(engine.load(matrix), values, reply_bytes)
    wanted = numbers(values) @ numbers(matrix).T % 2**88 >> 8 * (11 - reply_bytes)
    assert numbers(found).tolist() == wanted.tolist()


@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 70), st.integers(1, 20)),
    choices=st.sampled_from([range(256), [0, 0x7F, 0x80, 0xFF], [0x7F, 0x80]]),  # long carries
    reply_bytes=st.sampled_from([8, 11]),
    seed=st.integers(0, 2**32),
)
def test_wide_words_of_any_shape(engine, shape, choices, reply_bytes, seed):
    rng, (outputs, inputs, rows) = np.random.default_rng(seed), shape
    matrix, values = (
        rng.choice(choices, (n, inputs, 11)).astype(np.uint8) for n in (outputs, rows)
    )
    assert_exact_on_wide_words(engine, matrix, values, reply_bytes)


def test_the_largest_wide_limbs_past_the_width_at_which_int32_wraps(engine):
    both = np.full((4, 2 * 18_720 + 8, 11), 0x7F, np.uint8)
    both[1, :, 0], both[2], both[3, :, ::2] = 0x80, 0xFF, 0xFF
    assert_exact_on_wide_words(engine, both, both)


def test_a_wrong_wide_product_is_found_at_start_up(monkeypatch):
    monkeypatch.setattr("veilmul_server.engine.wide.WideSum.carry", lambda _: None)
    with pytest.raises(VeilmulError, match="wrong products"):
        selftest.choose_engine("cpu")


def test_the_start_up_test_passes(engine):
    assert selftest._is_exact(engine)


@pytest.mark.slow
def test_the_fused_kernels_under_tritons_interpreter():
    pytest.importorskip("triton")
    command = sys.executable, "-m", "pytest", "-q", __file__, "-k", "interpreted"
    printed = run(*command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}).stdout
    assert "skipped" not in printed


def test_ordinary_weights_take_two_int8_limbs(rng):
    matrix = rng.integers(-30_000, 30_000, (16, 16))
    assert LimbEngine(CPU, INT8).load(low_bytes(matrix, 3)).slabs[0].shape == (2, 16, 16)


def test_a_wrong_int8_product_is_found_at_start_up(monkeypatch):
    def saturating(a, b):
        return INT8.multiply(a, b).clamp(-(2**25), 2**25)

    monkeypatch.setattr(selftest, "INT8", LimbProduct("int8", torch.int8, saturating))
    assert selftest.choose_engine("cpu").name == "float64"


@pytest.mark.parametrize(
    ("int8_cost", "spinning", "wanted"),
    [(1, "int8", "int8"), (100, "float64", "float64")],
    ids=["quick int8", "slow int8"],
)
def test_a_busy_machine_does_not_sway_the_choice(monkeypatch, int8_cost, spinning, wanted):
    """Threads that wait for one that has lost its core spin, and the clock counts that."""
    ticks, threads = [], torch.get_num_threads()

    def costing(product, multiply, cost):
        def counted(a, b):
            ticks.append(cost + 1000 * (product.name == spinning and torch.get_num_threads() > 1))
            return multiply(a, b)

        return LimbProduct(product.name, product.dtype, counted)

    def exact_int8(a, b):
        return FLOAT64.multiply(a, b).int()

    monkeypatch.setattr(selftest, "INT8", costing(INT8, exact_int8, int8_cost))
    monkeypatch.setattr(selftest, "FLOAT64", costing(FLOAT64, FLOAT64.multiply, 5))
    monkeypatch.setattr(selftest, "time", SimpleNamespace(thread_time=lambda: sum(ticks)))
    torch.set_num_threads(2)
    try:
        assert selftest.choose_engine("cpu").name == wanted
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


def test_products_are_exact_where_onednn_saturates():
    script = """
import numpy as np
from veilmul_server.engine.selftest import choose_engine
engine, rng = choose_engine("cpu"), np.random.default_rng(1)
w, x = rng.integers(0, 2**64, (2, 300, 300, 1), np.uint64)
found = engine.multiply(engine.load(w.view("u1")), x.view("u1"), 8)
assert (found.view("u8")[..., 0] == x[..., 0] @ w[..., 0].T).all()
"""
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_a_gpu_server_uses_int8_and_gives_the_cpus_bits(device, rng):
    w, x = gaussian(rng, 1000, 777), gaussian(rng, 300, 777)
    gpu_engine = selftest.choose_engine(device)
    assert gpu_engine.name == "fused int8"
    with TappedServer(gpu_engine) as gpu, TappedServer(selftest.choose_engine("cpu")) as cpu:
        with cpu.connect(level=0) as client:
            wanted = client.upload(w)(x)
        for level, pads in MODES:
            with gpu.connect(level=level) as client:
                found = client.upload(w, pads=pads)(torch.tensor(x, device=device))
            assert found.is_cuda
            assert relative_error(found.cpu(), wanted) == 0


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_a_gpu_that_runs_out_of_memory_is_emptied_and_carries_on(device, rng):
    w, x = gaussian(rng, 4096, 4096), gaussian(rng, 8, 4096)  # 32 MiB on the device
    engine = selftest.choose_engine(device)
    torch.cuda.empty_cache()
    failures = torch.cuda.memory_stats()["num_ooms"]
    limit = torch.cuda.memory_reserved() + (320 << 20)
    torch.cuda.set_per_process_memory_fraction(limit / engine.memory)
    try:
        with TappedServer(engine) as server, server.connect(level=0) as client:
            matrices = [client.upload(np.roll(w, shift, axis=0)) for shift in range(12)]
            for shift, matrix in enumerate(matrices):
                assert relative_error(matrix(x), np.roll(x @ w.T, shift, axis=1)) < 3e-4
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_a_gpu_without_triton_uses_torchs_products(device, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "veilmul_server.engine.fused", None)
    assert selftest.choose_engine(device).name == "int8"
    assert "slower products" in caplog.text
