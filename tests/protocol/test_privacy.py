"""What the server receives."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import veilmul
from support.harness import (
    MODES,
    TappedServer,
    assert_no_pad_twice,
    gaussian,
    relative_error,
    sent_words,
    uniformity,
)
from veilmul.accuracy.resolution import LossWatch
from veilmul.secret import entropy
from veilmul.secret.keys import Keys
from veilmul.secret.matrices import MatrixSecrets
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.protocol.params import HIDDEN, HIDDEN_LATTICE
from veilmul_common.protocol.shapes import bucket
from veilmul_server.errors import Overloaded

masked_modes = pytest.mark.parametrize(("level", "pads"), MODES[2:])
UNIFORM = 8  # deviations


@pytest.mark.parametrize("level", [0, 1, 2, 3])
def test_ids_reach_the_server_only_at_level_0(server, level):
    server.tap.record()
    with server.connect(level=level, user="ada.lovelace", device="laptop-17") as client:
        client.upload(np.eye(2))([1, 2])
    received = b"".join(server.tap.everything)
    assert (b"ada.lovelace" in received, b"laptop-17" in received) == (level == 0, level == 0)


def test_a_pseudonym_is_stable_but_bound_to_address_and_key(server):
    def pseudonym(host, **options):
        host.tap.record()
        host.connect(level=1, user="ada", device="ada", **options).close()
        hello = pb.DescribeRequest.FromString(host.tap.everything[1])
        assert hello.user != hello.device
        return hello.user

    with TappedServer() as other:
        assert pseudonym(server) == pseudonym(server) != pseudonym(other)
    assert pseudonym(server) != pseudonym(server, key=bytes(32))


@masked_modes
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_inputs_look_uniform_and_differ_on_each_call(server, rng, level, pads, value):
    with server.connect(level=level) as client:
        matrix = client.upload(gaussian(rng, 3, 64), pads=pads)
        server.tap.record()
        for _ in range(2):
            matrix(np.full((256, 64), value))
    words = np.vstack(list(sent_words(server.tap.products)))
    width = server.tap.products[0].request.product.word_bytes
    for view in (words, words[:256] - words[256:], np.diff(words, axis=0), np.diff(words, axis=1)):
        assert uniformity(view.copy().view("u1").reshape(-1, 8)[:, -width:]) < UNIFORM
    sent = np.concatenate([seen.values for seen in server.tap.products])
    assert uniformity(sent.reshape(-1, width)) < UNIFORM


def test_the_uniformity_test_fails_on_unmasked_inputs(server, rng):
    server.tap.record()
    with server.connect(level=1) as client:
        client.upload(gaussian(rng, 3, 64))(gaussian(rng, 512, 64))
    assert uniformity(server.tap.products[0].values.reshape(-1, 5)) > 100


@pytest.mark.parametrize("level", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_lattice_pads_carry_fresh_noise_of_the_right_size(server, rng, monkeypatch, level):
    """With one secret forced on two blocks, what differs between them is the noise alone."""
    secret = entropy.ternary()
    monkeypatch.setattr(entropy, "ternary", lambda: secret)
    with server.connect(level=level) as client:
        matrix = client.upload(gaussian(rng, 3, 300), pads="lattice")
        server.tap.record()
        for _ in range(2):
            matrix.prepare(4096)
            for _ in range(128):  # each one message, so that they arrive in order
                matrix(np.zeros((32, 300)))
    sent = np.concatenate([seen.values for seen in server.tap.products]).reshape(2, 4096, 300, -1)
    first, second = sent[..., :8].copy().view("u8")[..., 0]
    unscale = pow(Keys.load(None).alpha, -1, 2**64) if level == 3 else 1
    difference = ((first - second) * np.uint64(unscale)).view(np.int64)
    np.testing.assert_allclose(difference.std(axis=0), np.sqrt(21), rtol=0.08)
    assert np.abs(np.corrcoef(difference.T) - np.eye(300)).max() < 0.12


def test_secrets_have_their_distributions():
    noise = np.clip(entropy.noise(1_000_003), -10, 10)
    cumulative = stats.binom.cdf(np.arange(11, 31), 42, 0.5)
    expected = np.diff([0, *cumulative, 1]) * noise.size
    assert stats.chisquare(np.bincount(noise + 10), expected).pvalue > 1e-9
    ternary = np.concatenate([entropy.ternary() for _ in range(1000)])
    assert stats.chisquare(np.bincount(ternary + 1, minlength=3)).pvalue > 1e-9


@pytest.mark.parametrize("w", [np.zeros((4200, 20)), np.ones((4200, 20))])
def test_a_hidden_matrix_looks_uniform_and_differs_on_each_upload(server, w):
    server.tap.record()
    with server.connect() as client:
        kept = [client.upload(w, precision="high") for _ in range(2)]
    assert all(matrix.hidden for matrix in kept)
    words = np.concatenate([part.values for part in server.tap.parts]).view("u8").reshape(4, -1, 20)
    differences = [a - b for a, b in itertools.combinations(words, 2)]
    between_blocks = words[:, :104] - words[:, 4096:4200]
    for view in (*words, *differences, between_blocks):
        assert uniformity(view.view("u1").reshape(-1, 8)) < UNIFORM


@pytest.mark.parametrize("params", [HIDDEN, HIDDEN_LATTICE], ids=["64 bits", "88 bits"])
def test_every_encryption_draws_fresh_noise_and_a_fresh_seed(monkeypatch, params):
    """With S forced to zero, the ciphertext of zeros is the noise alone."""
    monkeypatch.setattr(entropy, "ternary", lambda: np.zeros(4096, np.int8))
    noises, seeds = [], set()
    for _ in range(2):
        secrets = MatrixSecrets(500, 64, 1, params, for_pads=False)
        blocks = list(secrets.upload(np.zeros((500, 64), np.int32), keep=False))
        raw = np.concatenate([block.values for block in blocks]).reshape(-1, params.word_bytes)
        noises.append(raw[:, :8].copy().view(np.int64))
        seeds |= {block.seed for block in blocks if block.seed}
    assert (noises[0] - noises[1]).std() == pytest.approx(np.sqrt(21), rel=0.05)
    assert len(seeds) == 4


def test_public_randomness_travels_as_seeds_that_make_no_secret(server, rng, monkeypatch):
    drawn, fresh_key = [], entropy.fresh_key
    monkeypatch.setattr(entropy, "fresh_key", lambda: drawn.append(fresh_key()) or drawn[-1])
    server.tap.record()
    with server.connect() as client:
        client.upload(gaussian(rng, 40, 70), pads="lattice")
    assert sum(seen.values.size for seen in server.tap.seen) == 40 * 70 * 11
    assert (
        uniformity(np.concatenate([part.values for part in server.tap.parts]).reshape(-1, 11))
        < UNIFORM
    )
    seeds = {seen.request.part.seed for seen in server.tap.parts} - {b""}
    seeds |= {seen.request.product.seeded.seed for seen in server.tap.products}
    received = b"".join(server.tap.everything)
    assert {key for key in drawn if key in received} == seeds
    assert len(seeds) == 4  # for three panels of A, and for a


def test_outputs_are_mended_only_after_the_last_reply(server, rng, monkeypatch):
    """How long that takes depends on the data, which pauses between chunks would show."""
    requests_by_then, inspect = [], LossWatch.inspect
    monkeypatch.setattr(
        LossWatch,
        "inspect",
        lambda *a: requests_by_then.append(len(server.tap.seen)) or inspect(*a),
    )
    with server.connect(level=2) as client:
        matrix = client.upload(np.eye(64, dtype="f4"))
        server.tap.record()
        matrix(gaussian(rng, 200_000, 64))
    assert len(server.tap.seen) > 16
    assert set(requests_by_then) == {len(server.tap.seen)}


def test_a_lost_matrix_is_restored_from_the_same_ciphertext(server, rng):
    w, x = gaussian(rng, 30, 70), gaussian(rng, 3, 70)
    with server.connect() as client:
        server.tap.record()
        matrix, first = client.upload(w), [part.message for part in server.tap.parts]
        server.store.expire(0)
        server.tap.record()
        assert relative_error(matrix(x), x @ w.T) < 1e-3
        assert [part.message for part in server.tap.parts] == first


def test_level_3_shows_only_bucketed_row_counts(server, rng):
    with server.connect() as client:
        matrix = client.upload(gaussian(rng, 3, 8))

        def shape_of_call(rows):
            server.tap.record()
            assert len(matrix(gaussian(rng, rows, 8))) == rows
            return sorted(
                (seen.request.product.rows, len(seen.message)) for seen in server.tap.seen
            )

        for low, high in ((1, 4), (5, 8), (129, 256), (897, 1024)):
            assert shape_of_call(low) == shape_of_call(high) != shape_of_call(high + 1)


def test_buckets_are_few_and_waste_little():
    buckets = {rows: bucket(rows) for rows in range(1, 100_001)}
    assert len(set(buckets.values())) < 45
    assert all(rows <= size <= max(256, 1.25 * rows) for rows, size in buckets.items())


@pytest.mark.parametrize("pads", ["lattice", "precomputed"])
@pytest.mark.parametrize("memory", ["4 GiB", "2 MiB"])
def test_no_pad_twice_under_threads(server, rng, pads, memory):
    sizes = rng.integers(1, 900, 60)
    with server.connect(level=2, memory=memory) as client, ThreadPoolExecutor(8) as pool:
        matrices = [client.upload(gaussian(rng, 3, 16), pads=pads) for _ in range(2)]
        server.tap.record()
        matrices[0].prepare(1000)
        list(pool.map(lambda rows: matrices[rows % 2](np.zeros((rows, 16))), sizes))
    assert_no_pad_twice(server.tap.products, sizes.sum())


@pytest.mark.parametrize("pads", ["lattice", "precomputed"])
def test_no_pad_twice_under_retries(server, rng, pads):
    failures = iter(["cut", "overload", "lose"])

    def fail(seen, context):
        failure = seen.request.HasField("product") and next(failures, None)
        if failure == "lose":
            server.store.expire(0)
        elif failure == "cut":
            context.cancel()
        elif failure:
            raise Overloaded("try again")

    with server.connect(level=2) as client:
        matrix = client.upload(gaussian(rng, 3, 16), pads=pads)
        server.tap.record()
        server.tap.on_request = fail
        assert not matrix(np.zeros((100, 16))).any()
        assert client.stats.retries == 3
    assert_no_pad_twice(server.tap.products, 400)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_no_pads(rng):
    w = gaussian(rng, 3, 16)
    with veilmul.local(level=2) as client:
        matrix = client.upload(w, pads="lattice")
        matrix.prepare(100)
        pool = matrix._remote._secrets.pools[0]
        child = os.fork()
        if not child:
            refusals = 0
            try:
                for use in (lambda: matrix(np.ones(16)), lambda: pool.take(1, 1)):
                    try:
                        use()
                    except veilmul.VeilmulError as error:
                        refusals += "fork" in str(error)
                client.close()  # must leave the parent's server alone
            finally:
                os._exit(refusals)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        assert relative_error(matrix(np.ones(16)), w.sum(axis=1)) < 1e-4
