"""An attempt on a hidden matrix by a server that also reads the outputs of inputs that it chose.

The output for a unit input is a column of the matrix. If it still holds the encryption's noise,
then that column's ciphertext is an exact equation in the key S, and S opens every other column.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import veilmul
from veilmul.audit.attempts import FAILS_BELOW, SUCCEEDS_FROM, likeness
from veilmul.audit.modes import MODES, Claim, Mode, Stage, params_of
from veilmul.audit.observers import stored_matrix
from veilmul.core.scheme import Scheme
from veilmul.core.session import Session
from veilmul.secret.encoding import Codec
from veilmul.secret.masking import Mask
from veilmul_common.arrays import Array, Bytes, Floats, Words
from veilmul_common.jit.lanes import aligned_empty
from veilmul_common.protocol import fixedpoint
from veilmul_common.protocol.params import MATRIX_NORM, RING_DEGREE
from veilmul_common.ring.polynomials import EXACT, Polynomials, ternary_spectrum

# A column's equation can be solved half the time, so with so many the control all but never fails.
_CHOSEN = 24
_UNSEEN = 16  # with 32 inputs or fewer, the client would recompute the smallest outputs itself
_REPEATS = 32  # their mean takes the FFT's error out of the control's outputs
_MODULUS = 256  # S is ternary, so the low bits of the equation are enough
_NEWTON_STEPS = 15  # each doubles the precision, which must reach 8 N
_TWIST = np.exp(1j * np.pi * np.arange(RING_DEGREE) / RING_DEGREE)


class PublishedOutcome(NamedTuple):
    """How much of the columns that were never published an attempt recovered, from 0 to 1."""

    protection: str
    must_resist: bool
    score: float

    @property
    def claim(self) -> Claim:
        if self.must_resist:
            text = f"Published outputs do not open a hidden matrix ({self.protection})"
            return Claim(text, self.score < FAILS_BELOW)
        text = f"Published outputs open a hidden matrix ({self.protection})"
        return Claim(text, self.score >= SUCCEEDS_FROM)


def published_attempts(stage: Stage, random: np.random.Generator) -> Iterator[PublishedOutcome]:
    for mode in (mode for mode in MODES if mode.level == 3):
        with stage.connect(mode) as client:
            yield PublishedOutcome(str(mode), True, _attempt(stage, client, mode, random))
    mode = Mode(3, "precomputed")
    with stage.connect_with(_NoisySession, mode) as client:
        score = _attempt(stage, client, mode, random)
    yield PublishedOutcome("control: noise left in the results", False, score)


class _Unrounded(Mask):
    """The control: a real mask, but for the rounding that takes the noise out of a result."""

    def remove_to_floats(
        self, z: Bytes, pads: Words, r: Words, codec: Codec, row_units: Floats, out: Array
    ) -> Words:
        sums = super().remove_to_floats(z, pads, r, codec, row_units, out)
        noisy = (z.view(np.uint64) - pads[:, : out.shape[1]]).view(np.int64)
        out[:] = (noisy / 2**self.params.matrix_guard_bits * codec.units * row_units[:, None])[
            : len(out)
        ]
        return sums


class _NoisySession(Session):
    def new_mask(self, scheme: Scheme) -> Mask:
        return _Unrounded(scheme.params, self.options.keys.alpha, scheme.shape.outputs)


def _attempt(
    stage: Stage, client: veilmul.Client, mode: Mode, random: np.random.Generator
) -> float:
    w = random.standard_normal((RING_DEGREE, _CHOSEN + _UNSEEN))
    with stage.server.recording() as seen:
        matrix = client.upload(w, pads=mode.pads, precision="standard", input_scale=1)
    chosen = np.eye(_CHOSEN, w.shape[1]).repeat(_REPEATS, axis=0)
    outputs = matrix(chosen).reshape(_CHOSEN, _REPEATS, -1).mean(axis=1)

    # The attacker is even given each row's scale, which the client never sends.
    units = fixedpoint.encode(w, np.ones(w.shape[1]), MATRIX_NORM).units
    guard = 2 ** params_of(matrix).matrix_guard_bits
    columns = np.rint(outputs / units * guard).astype(np.int64)
    tops, uniform = np.split(stored_matrix(seen, low_bytes=True), 2)
    scores = [0.0]
    for column, top, a in zip(columns, tops.T, uniform.T, strict=False):
        if (a % 2).sum() % 2:  # or it has no inverse
            s = _times((top - column.view(np.uint64)) % _MODULUS, _inverse(a % _MODULUS))
            opened = _decrypted(tops[:, _CHOSEN:], uniform[:, _CHOSEN:], s)
            scores.append(likeness(opened, w[:, _CHOSEN:]))
    return float(max(scores))


def _times(first: Array, second: Array) -> Array:
    """The product of two polynomials mod X^N + 1, with centred coefficients mod _MODULUS."""
    product = np.fft.ifft(np.fft.fft(first * _TWIST) * np.fft.fft(second * _TWIST)) / _TWIST
    return (np.rint(product.real).astype(np.int64) + _MODULUS // 2) % _MODULUS - _MODULUS // 2


def _inverse(a: Array) -> Array:
    """By Newton's method, for a polynomial whose coefficients have an odd sum."""
    inverse = one = np.eye(1, RING_DEGREE, dtype=np.int64)[0]
    for _ in range(_NEWTON_STEPS):
        inverse = _times(inverse, 2 * one - _times(a, inverse))
    return inverse


def _decrypted(tops: Words, uniform: Words, s: Array) -> Array:
    """W̃ in the low 64 bits, if `s` is the key."""
    a, products = Polynomials(_UNSEEN, EXACT), aligned_empty(uniform.shape, np.uint64)
    a.fill(0, np.ascontiguousarray(uniform))
    a.transform()
    a.multiply(ternary_spectrum(s.clip(-1, 1).astype(np.int8)), products)
    return (tops - products).view(np.int64)
