"""The SDK as its users meet it."""

import copy
import gc
import os
import pickle
import stat
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import veilmul
from support.harness import gaussian, relative_error
from veilmul import InputError
from veilmul.net.pipeline import Pipeline
from veilmul.secret.keys import Keys
from veilmul.secret.pads.stock import PadStock


@pytest.fixture
def w(rng):
    return gaussian(rng, 6, 40)


@pytest.mark.parametrize("leading", [(), (1,), (5,), (2, 3, 4), (0,), (3, 0)])
@pytest.mark.parametrize("level", [0, 3])
def test_any_leading_shape(server, rng, w, level, leading):
    x = gaussian(rng, *leading, 40)
    with server.connect(level=level) as client:
        y = client.upload(w)(x)
    assert (y.shape, y.dtype) == ((*leading, 6), np.float32)
    np.testing.assert_allclose(y, x @ w.T, atol=2e-3)


def test_lists_integers_and_awkward_arrays_go_in_unchanged(client, rng, w):
    x = gaussian(rng, 4, 6, 80)
    frozen = x[0, :, :40].copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + frozen.tobytes(), np.float32, offset=1)[:40]
    inputs = [
        frozen, unaligned, frozen.tolist(), frozen.astype(">f8"), frozen > 0,
        frozen.astype(np.float16), (frozen * 50).astype(np.int16), x[..., ::2], x[::-1, ::2, 40:],
        x[..., :40].transpose(1, 0, 2), np.broadcast_to(frozen[0], (3, 40)),
    ]  # fmt: skip
    matrix, w_before = client.upload(w), w.copy()
    for given in inputs:
        before = np.array(given)
        found = matrix(given)
        assert found.dtype == (before @ w.T).dtype
        assert relative_error(found, before @ w.T) < 1e-4
        assert np.array_equal(given, before)
    assert np.array_equal(w, w_before)


def test_integer_matrices_give_float64(client):
    found = client.upload([[1, 2], [3, 4]])([[5, 6]])
    assert found.dtype == np.float64
    np.testing.assert_allclose(found, [[17, 39]], rtol=1e-9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_tensors_come_back_as_tensors(client, w, dtype):
    weight, x = torch.nn.Parameter(torch.tensor(w, dtype=dtype)), torch.randn(3, 40).to(dtype)
    found = client.upload(weight)(x)
    assert found.dtype == dtype
    wanted = x.double() @ weight.detach().double().T
    assert relative_error(found.double(), wanted) < max(1e-4, torch.finfo(dtype).eps)


def test_a_gradient_is_refused_rather_than_lost(client, w):
    x = torch.randn(3, 40, requires_grad=True)
    with pytest.raises(InputError, match="offload"):
        (client.upload(w)(x).sum() + x.sum()).backward()


def test_later_changes_to_the_matrix_have_no_effect(client, rng, w):
    x = gaussian(rng, 3, 40)
    matrix, wanted = client.upload(w), x @ w.T
    w[:] = 0
    assert relative_error(matrix(x), wanted) < 1e-4


def test_defaults(server, rng):
    with server.connect() as client:
        matrix = client.upload(rng.standard_normal((4, 4)))
        assert (client.level, matrix.hidden, matrix.precision) == (3, True, "high")
        wide = client.upload(gaussian(rng, 512, 512), hide=False)
        assert (wide.hidden, wide.precision) == (False, "standard")
        assert (matrix.pads, wide.pads) == ("precomputed", "lattice")


def with_value(value):
    x = np.ones((2, 3, 40))
    x[1, 2, 7] = value
    return x


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (with_value(np.nan), r"x\[1, 2, 7\] is nan; expected finite"),
        (with_value(-np.inf).astype(np.float32), r"x\[1, 2, 7\] is -inf"),
        (torch.tensor(with_value(np.inf)), r"x\[1, 2, 7\] is inf"),
        (with_value(np.nan)[1, 2], r"x\[7\] is nan"),
        (with_value(1e300), r"x\[1, 2, 7\] is beyond"),
        (np.ones((2, 39)), r"shape \(2, 39\); this matrix expects \(\.\.\., 40\)"),
        (3.0, r"shape \(\)"),
        ("text", "real numbers .* got str"),
        (None, "got NoneType"),
        (np.ones(40, complex), "got complex128"),
        ([[1.0] * 40, [1.0]], "equal length"),
        (np.ma.masked_greater(with_value(2), 1), "masked"),
        (torch.ones(2, 40).to_sparse(), "dense tensor"),
        (torch.ones(2, 40, device="meta"), "holds values"),
    ],
)
def test_bad_inputs_are_refused_before_anything_is_sent(server, client, w, x, message):
    matrix = client.upload(w)
    server.tap.record()
    with pytest.raises(InputError, match=message):
        matrix(x)
    assert not server.tap.seen
    assert relative_error(matrix(np.ones(40)), w.sum(axis=1)) < 1e-4


@pytest.mark.parametrize(
    ("w", "options", "message"),
    [
        (np.ones(3), {}, r"expected \(outputs, inputs\)"),
        (np.ones((0, 3)), {}, "neither of them 0"),
        ([[1, np.nan]], {}, r"w\[0, 1\] is nan"),
        (np.broadcast_to(1.0, (2**21, 2**21)), {}, "the limit is 1,048,576"),
        (np.eye(2), {"pads": "none"}, "pads= must be one of"),
        (np.eye(2), {"precision": "low"}, "precision= must be one of"),
        (np.eye(2), {"hide": None}, "True or False"),
        (np.eye(2), {"input_scale": [1, 2, 3]}, r"expected one number or \(2,\)"),
        (np.eye(2), {"input_scale": [1, 0]}, r"input_scale\[1\] must be a positive"),
    ],
)
def test_bad_uploads(client, w, options, message):
    with pytest.raises(InputError, match=message):
        client.upload(w, **options)
    assert not client.closed


@pytest.mark.parametrize(
    "options",
    [
        {"level": 4}, {"level": True}, {"level": "2"}, {"timeout": 0}, {"memory": "lots"},
        {"memory": -1}, {"priority": "now"}, {"key": b"short"}, {"key": 5}, {"user": 5},
        {"token": "two words"}, {"token": "é"},
    ],
)  # fmt: skip
def test_bad_connection_options(server, options):
    with pytest.raises(InputError, match=f"{next(iter(options))}="):
        server.connect(**options)


def test_one_client_serves_many_threads(server, rng):
    w = gaussian(rng, 48, 64)
    batches = [gaussian(rng, rows, 64) for rows in rng.integers(1, 3000, 48)]
    with server.connect(level=2) as client, ThreadPoolExecutor(12) as pool:
        matrices = list(
            pool.map(lambda p: client.upload(w, pads=p), ["lattice", "precomputed"] * 2)
        )
        results = list(pool.map(lambda i: matrices[i % 4](batches[i]), range(48)))
        assert (client.stats.calls, client.stats.rows) == (48, sum(map(len, batches)))
    assert max(relative_error(y, x @ w.T) for x, y in zip(batches, results, strict=True)) < 1e-4


def test_stats_count_what_the_server_saw(server, client, rng, w):
    matrix = client.upload(w, precision="high")
    before = client.stats
    server.tap.record()
    matrix(gaussian(rng, 10, 40))
    stats = client.stats - before
    assert (stats.calls, stats.rows, stats.products_checked, stats.messages) == (1, 10, 30, 2)
    assert stats.bytes_sent == sum(len(seen.message) for seen in server.tap.seen)
    assert 30 * 6 * 5 < stats.bytes_received < 30 * 6 * 5 + 10
    assert [stage for stage, seconds in stats.seconds.items() if seconds <= 0] == ["setup"]


@pytest.mark.parametrize("pads", ["lattice", "precomputed"])
def test_prepared_pads_are_the_ones_used(server, rng, w, pads, monkeypatch):
    x = gaussian(rng, 5000, 40)
    with server.connect(level=3) as client:
        matrix = client.upload(w, pads=pads, precision="high", hide=False)
        matrix.prepare(len(x))
        monkeypatch.setattr("veilmul.core.pool.PadPool._make_on_demand", None)
        assert relative_error(matrix(x), x @ w.T) < 1e-6


@pytest.fixture
def made(monkeypatch):
    """Calls a function on each block of pads that is made, and collects what it returns."""

    def watch(note):
        notes, make = [], PadStock.make
        monkeypatch.setattr(
            PadStock,
            "make",
            lambda stock, maker, blank: notes.append(note(blank)) or make(stock, maker, blank),
        )
        return notes

    return watch


@pytest.mark.parametrize(
    ("rows", "calls", "blocks"),
    [(256, 34, [256, *[1024] * 4, 4096, 4096]), (1, 2177, [128, 512, 512, 1024, 1024])],
)
def test_repeated_calls_soon_get_large_blocks_of_pads(client, w, made, rows, calls, blocks):
    matrix, sizes = client.upload(w, pads="lattice"), made(lambda pads: pads.rows)
    for _ in range(calls):
        matrix(np.ones((rows, 40)))
    assert sizes == blocks


def test_chunks_that_overtake_each_other_waste_no_pads(client, rng, made, monkeypatch):
    w, x = gaussian(rng, 4, 4096), gaussian(rng, 1000, 4096)
    matrix, sizes = client.upload(w, pads="precomputed"), made(lambda pads: pads.rows)

    def backwards(link, job, meter):
        assert job.chunks > 4
        turned = job._replace(begin=lambda n, tally: job.begin(job.chunks - 1 - n, tally))
        return Pipeline(link, turned, meter)

    monkeypatch.setattr("veilmul.core.remote.Pipeline", backwards)
    assert relative_error(matrix(x), x @ w.T) < 1e-3
    assert sum(sizes) == len(x)


def test_calls_that_nearly_fill_a_block_of_pads_keep_to_one(client, w, made):
    # Holding the memory under the block keeps malloc from giving the next the same address.
    matrix, blocks = client.upload(w, pads="lattice"), made(lambda p: p.inputs.base.base._block)
    for _ in range(3):
        matrix(np.ones((1000, 40)))
    assert [block is blocks[0] for block in blocks] == [True] * 3


def test_memory_limit_steers_and_refuses(server, rng):
    w = gaussian(rng, 512, 512)
    with server.connect(level=2, memory="8 MiB") as client:
        with pytest.raises(InputError, match=r"need 48\.\d MiB, and memory= leaves 8\.0 MiB"):
            client.upload(w, pads="lattice")
        matrix = client.upload(w)
        assert matrix.pads == "precomputed"
        with pytest.raises(InputError, match="memory="):
            matrix.prepare(10**12)
        matrix.prepare(512)


def test_closing_a_matrix_returns_its_memory_and_frees_the_server(server, rng):
    with server.connect(level=2, memory="20 MiB") as client:
        stored = server.store.tenant_bytes("local")
        for _ in range(3):
            with client.upload(gaussian(rng, 300, 100), pads="lattice") as matrix:
                matrix(gaussian(rng, 100, 100))
        assert server.store.tenant_bytes("local") == stored
        with pytest.raises(veilmul.VeilmulError, match="closed"):
            matrix(np.ones(100))
        client.upload(gaussian(rng, 300, 100))  # and forgotten
        deadline = time.monotonic() + 10
        while server.store.tenant_bytes("local") != stored and time.monotonic() < deadline:
            time.sleep(0.01)
        assert server.store.tenant_bytes("local") == stored


def test_a_long_batch_streams_within_the_memory_limit(rng):
    w, limit = gaussian(rng, 8, 256), 24 << 20
    x = np.broadcast_to(gaussian(rng, 256), (200_000, 256))  # 410 MB once masked
    with veilmul.local(level=2, memory=limit) as client:
        client.upload(w, pads="lattice")(x[:2])  # loads the kernels
        gc.collect()
        tracemalloc.start()
        y = client.upload(w, pads="lattice")(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    in_flight = min(max(os.cpu_count(), 2), 8) * (32 << 20)
    assert peak < limit + y.nbytes + in_flight
    assert relative_error(y[-1], w @ x[0]) < 1e-4


def test_handles_cannot_be_copied(client, w):
    for handle in (client, client.upload(w)):
        for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
            with pytest.raises(TypeError, match="cannot be copied"):
                duplicate(handle)


def test_a_closed_client_says_so(client, w):
    matrix = client.upload(w)
    client.close()
    client.close()
    for use in (lambda: matrix(np.ones(40)), lambda: client.upload(w), lambda: matrix.prepare(1)):
        with pytest.raises(veilmul.VeilmulError, match="client is closed"):
            use()


def test_the_key_is_made_once_and_for_its_owner_only(tmp_path, monkeypatch):
    monkeypatch.setenv("VEILMUL_HOME", str(tmp_path / "new"))
    with ThreadPoolExecutor(8) as pool:
        alphas = set(pool.map(lambda _: Keys.load(None).alpha, range(8)))
    (path,) = (tmp_path / "new").iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert alphas == {Keys.load(path).alpha}


@pytest.mark.parametrize("content", [b"", b"\xff" * 32, b"veilmul-key-1 " + b"z" * 64])
def test_a_damaged_key_is_reported_and_left_alone(tmp_path, monkeypatch, content):
    monkeypatch.setenv("VEILMUL_HOME", str(tmp_path))
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(InputError, match="not a key file"):
        Keys.load(None)
    assert (tmp_path / "key").read_bytes() == content


def test_a_version_1_key_file_opens_as_an_editor_saves_it(tmp_path):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfveilmul-key-1 " + b"AB" * 32 + b"\r\n")
    assert Keys.load(tmp_path / "key").alpha == Keys(b"\xab" * 32).alpha
