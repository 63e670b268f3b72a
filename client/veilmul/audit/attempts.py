"""Attempts to recover data from what a server saw. Each scores 0 for chance and 1 for success.

The attacker knows the protocol, and that the first row is all zeros, as a filler row would be. Each
attempt is made on the recording as it is, and with that row subtracted; the better score counts.
"""

from fractions import Fraction

import numpy as np
from sklearn.linear_model import LogisticRegression

from veilmul.audit.observers import Observer, ServerView
from veilmul_common.arrays import Array, Floats

ATTEMPTS = ("rescaling", "zeros", "repeated calls", "low rank", "classifier")
SUCCEEDS_FROM = 0.9
FAILS_BELOW = 0.3  # chance is more than six deviations below this in every attempt

_ROWS, _WIDTH, _RANK = 1024, 512, 4
_NEARLY_ZERO = 32  # beside encoded values of thousands


def attack(observe: Observer, random: np.random.Generator) -> dict[str, float]:
    patterns = random.standard_normal((_RANK, _WIDTH)) * (random.random((_RANK, _WIDTH)) < 0.5)
    data = (
        random.standard_normal((_ROWS, _RANK)) * (random.random((_ROWS, _RANK)) < 0.6)
    ) @ patterns
    changed, labels = random.random((2, _ROWS)) < 0.5
    second = np.where(changed[:, None], random.standard_normal(data.shape), data)
    either = random.standard_normal((2, _WIDTH))[labels.astype(int)]
    data[0] = second[0] = 0
    seen, seen_again, seen_either = observe([data, second, either])
    guesses = [_rescaled(integers, seen.plain_bits) for integers in _readings(seen)]
    difference = _integers(ServerView(seen.words - seen_again.words, seen.plain_bits))
    differs = np.abs(difference).max(axis=1) > 2 * _NEARLY_ZERO
    scores = (
        max(likeness(guess, data) for guess in guesses),
        max(_advantage(np.abs(guess) <= _NEARLY_ZERO, data == 0) for guess in guesses),
        _advantage(differs[1:], changed[1:]),
        max(map(_low_rank_share, guesses)),
        _told_apart(seen_either, labels),
    )
    return dict(zip(ATTEMPTS, map(float, scores), strict=True))


def _integers(view: ServerView) -> Array:
    """The plaintext's bits, rounded and centred."""
    spare = 64 - view.plain_bits
    return (view.words + np.uint64(1 << (spare - 1))).view(np.int64) >> spare


def _readings(view: ServerView) -> list[Array]:
    return [_integers(view), _integers(ServerView(view.words - view.words[0], view.plain_bits))]


def _rescaled(integers: Array, bits: int) -> Array:
    """Undo an unknown odd factor. The ratio of two values is that of two small integers."""
    modulus, spare, best = 1 << bits, 64 - bits, integers
    present = [int(value) for value in integers[1:8].ravel() if value % 2][:200]
    for first, second in zip(present[::2], present[1::2], strict=False):
        ratio = first * pow(second, -1, modulus) % modulus
        plain_second = Fraction(ratio, modulus).limit_denominator(1 << (bits // 2 - 1)).denominator
        inverse = np.uint64(plain_second * pow(second, -1, modulus) % modulus << spare)
        if _size(_times(integers[:8], inverse, spare)) < _size(best[:8]):
            best = _times(integers, inverse, spare)
    return best


def _times(integers: Array, factor: np.uint64, spare: int) -> Array:
    return (integers.view(np.uint64) * factor).view(np.int64) >> spare


def _size(integers: Array) -> float:
    return float(np.abs(integers).mean()) or np.inf


def _unit_rows(rows: Array) -> Floats:
    norms = np.linalg.norm(rows.astype(np.float64), axis=1, keepdims=True)
    return rows / np.where(norms > 0, norms, 1)


def likeness(guess: Array, data: Floats) -> float:
    """The mean cosine of the rows, up to one sign."""
    return abs((_unit_rows(guess) * _unit_rows(data)).sum(axis=1)[data.any(axis=1)].mean())


def _advantage(guess: Array, truth: Array) -> float:
    return max(0.0, guess[truth].mean() - guess[~truth].mean())


def _low_rank_share(guess: Array) -> float:
    """How much of the variation lies in as many directions as the data has."""
    energy = np.linalg.svd(guess - guess.mean(axis=0), compute_uv=False) ** 2
    return energy[:_RANK].sum() / energy.sum()


def _told_apart(view: ServerView, labels: Array) -> float:
    """Trained on the bits of half the rows, and scored on the others."""
    bits = np.unpackbits(np.ascontiguousarray(view.words[:, :16]).view(np.uint8), axis=1)
    half = len(labels) // 2
    model = LogisticRegression(max_iter=300).fit(bits[:half], labels[:half])
    return _advantage(model.predict(bits[half:]), labels[half:])
