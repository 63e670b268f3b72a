"""The fixed-point product in plain Python, with big integers. It shares no code with the client."""

import math

import numpy as np

MATRIX_NORM, INPUT_NORM = 212_927.0, 2.0**19


def encode_row(row, norm):
    """Integers, their unit, and what rounding left."""
    exponent = math.frexp(max(map(abs, row)))[1] - 20
    root = math.sqrt(sum(math.ceil(math.ldexp(abs(v), -exponent)) ** 2 for v in row))
    gain = math.ldexp(norm / root, -exponent) if root else 0.0
    integers = [round(v * gain) for v in row]
    rest = [v * gain - q for v, q in zip(row, integers, strict=True)]
    return integers, math.ldexp(root / norm, exponent), rest


def encode(rows, norm):
    integers, units, rests = zip(*(encode_row(row, norm) for row in rows.tolist()), strict=True)
    return np.array(integers, object), np.array(units), np.array(rests)


def product(w, x, factors, *, high=False):
    """`x @ w.T`. It knows of no level, pad or encryption, since none may change a bit."""
    least = factors[factors > 0].min(initial=1)
    w1, w_units, w_rest = encode(w * (least / np.where(factors > 0, factors, np.inf)), MATRIX_NORM)
    x1, x_units, x_rest = encode(x * factors, INPUT_NORM)
    sums = (x1 @ w1.T).astype(np.float64)
    if high:
        w2, w2_units, _ = encode(w_rest, MATRIX_NORM)
        x2, x2_units, _ = encode(x_rest, INPUT_NORM)
        first, second = (x2 @ w1.T).astype(np.float64), (x1 @ w2.T).astype(np.float64)
        sums += first * x2_units[:, None] + second * w2_units
    return sums * (w_units / least) * x_units[:, None]
