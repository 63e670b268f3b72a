"""The client's kernels and the framing, each against plain arithmetic."""

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from veilmul.secret import entropy
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.jit.lanes import aligned_empty
from veilmul_common.protocol import params, wire, words
from veilmul_common.protocol.keystream import Keystream
from veilmul_common.protocol.params import RING_DEGREE as N
from veilmul_common.ring import matrices
from veilmul_common.ring import polynomials as ring


def negacyclic(polynomial, secret):
    full = np.append(np.convolve(polynomial, secret.astype(np.uint64)), np.uint64(0))
    return full[:N] - full[N:]


@pytest.mark.parametrize("rows", [16, 32, 64, 512, 2048, N])
@pytest.mark.parametrize(("limbs", "limit"), [(ring.EXACT, 0), (ring.APPROXIMATE, 2**21)])
def test_ring_products(rng, rows, limbs, limit):
    columns, secret = rng.integers(0, 2**64, (N, 11), np.uint64), entropy.ternary()
    columns[:, 0] = 0x7FFF_FFFF_7FFF_FFFF if limbs == ring.EXACT else 0  # the largest limbs
    polynomials = ring.Polynomials(11, limbs)
    polynomials.fill(0, columns[:100])
    polynomials.fill(100, columns[100:])
    polynomials.transform()
    out = aligned_empty((rows, 48), np.uint64)  # large ones are written past the cache
    polynomials.multiply(ring.ternary_spectrum(secret), out)
    for column in (0, 7, 10):
        wanted = negacyclic(columns[:, column], secret)[:: N // rows]
        assert np.abs((out[:, column] - wanted).view(np.int64)).max() <= limit


@pytest.mark.parametrize("set_of", [params.VISIBLE, params.VISIBLE_LATTICE, params.HIDDEN])
def test_the_parameters_leave_room_at_the_widest(set_of):
    root = params.MAX_FEATURES**0.5
    noise = params.NOISE_BITS * (set_of is params.HIDDEN)
    matrix_norm = set_of.matrix_norm + (0.5 + noise) * root
    assert matrix_norm * (set_of.input_norm + 0.5 * root) < 2 ** (set_of.plain_bits - 1)
    if set_of.guard_bits:
        deviation = np.hypot(matrix_norm * params.NOISE_DEVIATION, 2**18)  # with the FFTs' error
        assert 2 ** (set_of.guard_bits - 1) > 11 * deviation


def test_the_clients_own_product_is_exact_at_the_widest():
    matrix = np.full((1, params.MAX_FEATURES), 853, np.int32)  # a hidden row's largest sum
    values = np.full((1, params.MAX_FEATURES), 2**64 - 1, np.uint64)
    out = matrices.multiply(matrix, values, 64)
    assert int(out[0, 0]) == -853 * params.MAX_FEATURES % 2**64


@given(st.lists(st.integers(0, 2**64 - 1), min_size=1, max_size=40), st.integers(1, 8))
def test_words_are_packed_little_endian(values, width):
    raw = words.pack(np.array(values, np.uint64), width)
    assert raw.tobytes() == b"".join(value.to_bytes(8, "little")[:width] for value in values)
    assert words.unpack(raw, width, 1)[0].tolist() == [
        (v << 64 - 8 * width) % 2**64 for v in values
    ]


@pytest.mark.parametrize("width", range(1, 9))
def test_packing_stays_within_its_arrays(rng, width):
    for count in range(1, 60):
        values = rng.integers(0, 2**64, count, np.uint64)
        raw, back = np.full(count * width + 64, 7, np.uint8), np.full(count + 8, 7, np.uint64)
        words.pack_into(values, width, raw[:-64])
        words.unpack_into(raw[:-64], width, back[:-8])
        assert back.tolist() == [*(values << np.uint64(64 - 8 * width)), *[7] * 8]
        assert raw[-64:].tolist() == [7] * 64


def test_the_stream_through_gcm_is_the_counter_modes():
    key = entropy.fresh_key()
    plain, quick = (
        Keystream(key).words(1, 70_004),
        Keystream(key, through_gcm=True).words(1, 70_000),
    )
    np.testing.assert_array_equal(quick, plain[:, 4:])


@pytest.mark.parametrize(("rows", "outputs"), [(1, 5), (9, N + 3)])
def test_products_are_subtracted_along_rows(rng, rows, outputs):
    stacked = rng.integers(0, 2**64, (rows, outputs + N), np.uint64)
    secrets = [entropy.ternary() for _ in range(0, outputs, N)]
    spectra = np.array([ring.ternary_spectrum(secret) for secret in secrets])
    found = ring.subtract_products(stacked, spectra, ring.EXACT)
    for row in {0, rows - 1}:
        products = np.concatenate([negacyclic(stacked[row, outputs:], each) for each in secrets])
        np.testing.assert_array_equal(found[row], stacked[row, :outputs] - products[:outputs])


@pytest.mark.parametrize("size", [1, 127, 128, 16384, 2**21 + 1])
def test_frames_are_ordinary_protobuf(rng, size):
    values, header = rng.integers(0, 256, size, np.uint8), pb.Request(product=pb.Product(rows=3))
    whole = pb.Request(values=values.tobytes(), product=header.product).SerializeToString()
    assert wire.frame(values, header) == whole
    found, rest = wire.unframe(whole, pb.Request)
    assert (found.tobytes(), rest) == (values.tobytes(), header)
    with pytest.raises(DecodeError):
        wire.unframe(whole[:size], pb.Request)
