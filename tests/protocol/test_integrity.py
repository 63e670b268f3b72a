"""A lying server gets IntegrityError, and the caller gets no value."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.harness import MODES, gaussian
from support.rig import until
from veilmul import IntegrityError
from veilmul.client import session_of
from veilmul.secret.freivalds import Check, StackCheck
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.protocol import wire
from veilmul_common.protocol.keystream import Keystream
from veilmul_common.protocol.params import RING_DEGREE
from veilmul_common.ring import polynomials as ring

slow = pytest.mark.slow
WIDE_PLACES = [8 * byte + byte % 8 for byte in range(11)]  # a bit in every byte of a wide word
every_mode = pytest.mark.parametrize(("level", "pads"), MODES)


@pytest.fixture
def w(rng):
    return gaussian(rng, 5, 12)


@pytest.fixture
def caught(server, rng, w):
    """Runs `lie()` after an honest call, and requires the next call to fail."""

    def caught(level, pads, lie, x=None, precision="standard"):
        x = gaussian(rng, 4, 12) if x is None else x
        with server.connect(level=level) as client:
            matrix = client.upload(w, pads=pads, precision=precision)
            server.tap.record()
            matrix(x)
            lie()
            with pytest.raises(IntegrityError):
                matrix(x)
            assert client.closed
            assert client.stats.retries == 0
        server.tap.reset()

    return caught


def flip(bit):
    def change(rows, _):
        rows[-1, bit // 8] ^= 1 << bit % 8

    return change


@pytest.mark.parametrize(
    ("level", "pads", "bits"),
    [
        (0, "auto", range(40)),
        (2, "precomputed", range(40)),
        (2, "lattice", range(2, 40)),  # the two below are guard bits, which are rounded away
        (3, "precomputed", range(64)),
        (3, "lattice", [0, 87]),
        pytest.param(
            3, "lattice", [*WIDE_PLACES, *(5 * 88 + bit for bit in WIDE_PLACES)], marks=slow
        ),
        (3, "precomputed", [5 * 64, 5 * 64 + 63, (5 + RING_DEGREE) * 64 - 1]),  # the lower stack
    ],
)
def test_any_flipped_bit_that_matters(server, caught, level, pads, bits):
    for bit in bits:
        caught(level, pads, lambda bit=bit: server.tap.falsify(flip(bit)))


LIES = {
    "swapped rows": lambda rows, _: rows[::-1],
    "a row short": lambda rows, _: rows[:-1],
    "a byte short": lambda rows, _: rows.ravel()[:-1],
    "a row over": lambda rows, _: np.vstack([rows, rows[:1]]),
    "nothing": lambda rows, _: rows[:0],
    "zeros": lambda rows, _: rows * 0,
}


@every_mode
@pytest.mark.parametrize("lie", LIES)
def test_rearranged_replies(server, caught, level, pads, lie):
    caught(level, pads, lambda: server.tap.falsify(LIES[lie]))


@pytest.mark.parametrize("replies", [None, [b"\x0a\xff"], [b"\xff\xff\xff"], [b"", b""]])
def test_a_stream_that_ends_early_or_is_garbage(server, caught, replies):
    caught(2, "auto", lambda: setattr(server.tap, "on_reply", lambda *_: replies))


def test_an_empty_message_before_the_right_reply(server, caught):
    caught(2, "auto", lambda: setattr(server.tap, "on_reply", lambda _, reply: [b"", reply]))


@every_mode
def test_a_replayed_reply(server, rng, w, level, pads):
    with server.connect(level=level) as client:
        matrix, x, earlier = client.upload(w, pads=pads), gaussian(rng, 4, 12), []
        server.tap.falsify(lambda rows, _: earlier.append(rows) or earlier[0])
        matrix(x)
        with pytest.raises(IntegrityError):
            matrix(x if level >= 2 else -x)  # with pads, even the same input's reply is stale


def use_another_matrix(server, other_id):
    def swap(seen, _):
        if seen.request.HasField("product"):
            seen.request.product.matrix = other_id
            return wire.frame(seen.values, seen.request)
        return None

    server.tap.on_request = swap


def upload_decoy(server, client, w, pads):
    server.tap.record()
    decoy = client.upload(w + np.eye(5, 12, dtype=np.float32) / 100, pads=pads)
    decoy(np.ones(w.shape[1]))
    return decoy, server.tap.products[-1].request.product.matrix


@every_mode
@pytest.mark.parametrize("zeros", [False, True])
def test_another_matrix(server, caught, w, level, pads, zeros):
    if zeros and level < 2:
        pytest.skip("without pads, zeros are the right answer for any matrix")
    with server.connect(level=level) as other:
        _decoy, other_id = upload_decoy(server, other, w, pads)
        x = np.zeros((4, 12)) if zeros else None
        caught(level, pads, lambda: use_another_matrix(server, other_id), x)


@pytest.mark.parametrize("level", [2, 3])
def test_one_wrong_matrix_for_both_hint_and_products(server, w, level):
    """It would pass on all-zero inputs, and so tell the server that they were zero."""
    with server.connect(level=level) as other, server.connect(level=level) as client:
        _decoy, other_id = upload_decoy(server, other, w, "lattice")
        use_another_matrix(server, other_id)
        with pytest.raises(IntegrityError):
            client.upload(w, pads="lattice")(np.zeros(12))


@pytest.mark.parametrize(
    ("level", "bits"),
    [
        (2, range(7, 64, 8)),
        (3, [*WIDE_PLACES, 87]),
        (3, [5 * 88 + bit for bit in (*WIDE_PLACES, 87)]),  # the lower stack
    ],
)
def test_a_false_hint(server, w, level, bits):
    for bit in bits:
        server.tap.falsify(flip(bit))
        with server.connect(level=level) as client, pytest.raises(IntegrityError):
            client.upload(w, pads="lattice")


@pytest.mark.parametrize("width", [8, 11])
def test_a_stacks_check_misses_no_single_wrong_bit(rng, width):
    stack, sent = rng.integers(0, 256, (2, 3, 3, width), np.uint8)
    a, b = ([[int.from_bytes(x, "little") for x in row] for row in m] for m in (stack, sent))
    words = (np.array(b, object) @ np.array(a, object).T % 256**width).ravel()
    reply = np.array([[*word.to_bytes(width, "little")] for word in words], np.uint8).reshape(3, -1)
    for bit in range(8 * reply.shape[1]):
        check = StackCheck(3, 3, width)
        check.absorb(stack[:2].reshape(2, -1), 0, 0)
        check.absorb(stack[2:].reshape(1, -1), 2, 0)
        expected, false = check.expect(sent.reshape(3, -1)), reply.copy()
        check.verified(reply, expected)
        flip(bit)(false, None)
        with pytest.raises(IntegrityError):
            check.verified(false, expected)


def test_full_words_need_the_odd_vector(rng):
    """Two uniform vectors miss a flipped top bit a quarter of the time."""
    w, x = rng.integers(0, 2**64, (2, 3, 3), np.uint64)
    y = x @ w.T
    y[0, 0] ^= np.uint64(1 << 63)

    def misses(**kind):
        check = Check(3, 3, **kind)
        check.absorb(w)
        try:
            check.verify(x, y, 64, "a hint")
        except IntegrityError:
            return False
        return True

    assert sum(misses() for _ in range(400)) > 40
    assert not any(misses(of_words=True) for _ in range(400))


def test_a_ciphertext_column_added_to_a_reply_never_meets_the_key(server, caught, monkeypatch):
    def lie():
        top, bottom = uploaded[-2:]
        uniform = Keystream(bottom.request.part.seed).words(RING_DEGREE, 12)
        column = np.vstack([top.values.view("u8").reshape(-1, 12), uniform])[:, 0]
        server.tap.falsify(lambda rows, _: (rows.view("u8") + column).view("u1"))
        monkeypatch.setattr(ring, "subtract_products", None)

    uploaded = []
    server.tap.on_request = lambda seen, _: uploaded.extend([seen] * seen.request.HasField("part"))
    caught(3, "precomputed", lie)


def test_filler_rows_are_checked(server, caught, rng):
    caught(3, "precomputed", lambda: server.tap.falsify(flip(40)), x=gaussian(rng, 5, 12))


@pytest.mark.parametrize(("rows", "row"), [(8, 0), (8, 7), (4, 0)])
def test_each_of_high_precisions_three_products_is_checked(server, caught, rows, row):
    def change(reply, _):
        reply[row % len(reply), 0] ^= len(reply) == rows

    caught(2, "precomputed", lambda: server.tap.falsify(change), precision="high")


def test_a_lie_late_in_a_long_batch(server, rng, w):
    with server.connect(level=2) as client:
        matrix, replies = client.upload(w), iter(range(100))
        server.tap.falsify(lambda rows, seen: flip(3)(rows, seen) if next(replies) == 6 else None)
        with pytest.raises(IntegrityError):
            matrix(gaussian(rng, 260_000, 12))


def test_a_failed_check_ends_everything_for_every_thread(server, rng, w):
    client = server.connect()
    matrix, bystander = client.upload(w), client.upload(w, pads="lattice")
    secrets = [
        weakref.ref(product) for m in (matrix, bystander) for product in m._remote._secrets.products
    ]
    server.tap.falsify(flip(40))

    def call(_):
        with pytest.raises(IntegrityError):
            matrix(gaussian(rng, 4, 12))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(8)))
    server.tap.reset()
    with pytest.raises(IntegrityError, match="closed because"):
        bystander(np.ones(12))
    gc.collect()
    assert [secret() for secret in secrets] == [None, None]
    assert all(stored._spool.closed for stored in bystander._remote._stored)


def test_a_failed_check_stops_every_stream_before_the_server_is_told_anything(server, rng, w):
    """The server holds up `Release`, and meanwhile counts what another thread still sends."""
    client, late = server.connect(level=2), []
    victim, busy = client.upload(w), client.upload(gaussian(rng, 7, 9))
    link, x = session_of(client).link, gaussian(rng, 1, 9)
    call = link.call

    def held(*arguments):
        time.sleep(0.1)  # for what was already on its way
        server.tap.record()
        time.sleep(0.3)
        late.extend(server.tap.seen)
        return call(*arguments)

    def keep_calling():
        while True:
            busy(x)

    link.call = held
    server.tap.falsify(lambda rows, seen: flip(3)(rows, seen) if len(rows) == 4 else None)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(keep_calling)
        until(lambda: client.stats.calls > 10)
        with pytest.raises(IntegrityError):
            victim(gaussian(rng, 4, 12))
        assert isinstance(other.exception(), IntegrityError)
    assert server.tap.recording
    assert late == []


def test_a_server_that_always_claims_to_have_lost_the_matrix_cannot_hold_a_call(server, w):
    with server.connect(level=2) as client:
        matrix, missing = client.upload(w), pb.Reply(missing=True).SerializeToString()
        server.tap.on_reply = lambda s, reply: [missing if s.request.HasField("product") else reply]
        with pytest.raises(Exception, match="keeps losing"):
            matrix(np.ones(12))
