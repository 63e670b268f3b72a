"""The client's kernels and the framing, each against plain arithmetic."""

import math
import runpy

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from support.rig import ROOT
from veilmul.secret import entropy
from veilmul_common import veilmul_pb2 as pb
from veilmul_common.jit.lanes import aligned_empty
from veilmul_common.protocol import params, wire, words
from veilmul_common.protocol.keystream import Keystream
from veilmul_common.protocol.params import RING_DEGREE as N
from veilmul_common.ring import matrices, wide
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


def numbers(raw, width):
    """Rows of bytes as Python's integers."""
    words = raw.reshape(len(raw), -1, width)
    return np.array([[int.from_bytes(word, "little") for word in row] for row in words], object)


def random_bytes(rng, rows, columns, width):
    raw = rng.integers(0, 256, (rows, columns * width), np.uint8)
    raw[0, :width], raw[-1, -width:] = 0xFF, 0
    return raw


@pytest.mark.parametrize("rows", [16, 512, N])
def test_ring_products_of_wide_words_with_noise(rng, rows):
    raw, secret = random_bytes(rng, N, 11, 11), entropy.ternary()
    polynomials = ring.Polynomials(11, ring.WIDE)
    polynomials.fill_from_bytes(0, raw)
    polynomials.transform()
    lows, tops = aligned_empty((2, rows, 48), np.uint64)
    spectrum = ring.ternary_spectrum(secret)
    polynomials.multiply(spectrum, tops, lows=lows, noise=lambda n: np.full(n, -21, np.int8))
    found = numbers(wide.pack(wide.WideWords(lows[:, :11], tops[:, :11])), 11)
    for column in (0, 10):
        words = numbers(raw, 11)[:, column]
        parts = ((words >> shift) % 2**44 for shift in (0, 44))
        low, high = (negacyclic(p.astype(np.uint64), secret).view(np.int64) for p in parts)
        wanted = (low.astype(object) + (high.astype(object) << 44) - 21) % 2**88
        assert found[:, column].tolist() == wanted[:: N // rows].tolist()


@pytest.mark.parametrize("width", [8, 11])
@pytest.mark.parametrize("columns", [1, 513, 1100])
def test_wide_sums_and_products(rng, width, columns):
    raw, vectors = random_bytes(rng, 3, columns, width), random_bytes(rng, 2, columns, 11)
    words, factor = numbers(raw, width) << (88 - 8 * width), 3**55
    scaled = np.empty((3, columns), np.uint64)
    sums = wide.project_rows(raw, width, wide.unpack(vectors, 11), wide.halves(factor), scaled)
    found = sums[..., 0].astype(object) + (sums[..., 1].astype(object) << 24)
    assert found.tolist() == (words @ numbers(vectors, 11).T % 2**88).tolist()
    assert scaled.tolist() == (words * factor % 2**88 >> 24).tolist()
    vectors = random_bytes(rng, 2, 4, 11)
    lows, tops = wide.combine_rows(wide.unpack(vectors, 11), 1, raw, width).astype(object)
    assert (lows + (tops << 24)).tolist() == (numbers(vectors, 11)[:, 1:] @ words % 2**88).tolist()


@pytest.mark.parametrize(
    ("name", "deviations"), [("VISIBLE_LATTICE", 34), ("HIDDEN", 19), ("HIDDEN_LATTICE", 10.2)]
)
def test_the_parameters_leave_room_at_the_widest(name, deviations):
    layout, rounding = getattr(params, name), 0.5 * params.MAX_FEATURES**0.5
    w, x = params.MATRIX_NORM + rounding, params.INPUT_NORM + rounding
    assert w * x < 2 ** (layout.plain_bits - 1)
    g, h, sigma = layout.input_guard_bits, layout.matrix_guard_bits, params.NOISE_DEVIATION
    of_pads, of_matrix = (w * sigma * 2**h if g else 0), (x * sigma * 2**g if h else 0)
    of_ffts = 2**18 * 2 ** (layout.word_bits - 64)
    cut = 2 ** (layout.word_bits - 8 * layout.reply_bytes - 1)
    assert 2 ** (g + h - 1) - cut > deviations * math.hypot(of_pads, of_matrix, of_ffts)


def test_the_clients_own_product_is_exact_at_the_widest():
    matrix = np.full((1, params.MAX_FEATURES), 208, np.int32)  # a row's largest sum
    values = np.full((1, params.MAX_FEATURES), 2**64 - 1, np.uint64)
    out = matrices.multiply(matrix, values, 64)
    assert int(out[0, 0]) == -208 * params.MAX_FEATURES % 2**64


def test_the_threat_models_estimates_are_those_of_the_parameters():
    table_row = runpy.run_path(str(ROOT / "scripts" / "security.py"))["table_row"]
    for layout in (params.VISIBLE_LATTICE, params.HIDDEN_LATTICE):
        assert table_row(layout.word_bits) in (ROOT / "docs" / "threat-model.md").read_text()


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
