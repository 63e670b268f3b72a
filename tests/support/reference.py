"""The fixed-point product in plain Python, with big integers. It shares no code with the client."""

import math

import numpy as np

NORMS = {False: (212_927.0, 2_408_995.0), True: (851_708.0, 150_562.0)}  # by hidden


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


def product(w, x, factors, *, high=False, noisy=None):
    """`x @ w.T`. `noisy` holds a hidden upload's integer matrices."""
    matrix_norm, input_norm = NORMS[noisy is not None]
    least = factors[factors > 0].min(initial=1)
    w1, w_units, w_rest = encode(w * (least / np.where(factors > 0, factors, np.inf)), matrix_norm)
    x1, x_units, x_rest = encode(x * factors, input_norm)
    if noisy is not None:
        noise = noisy[0] - w1.astype(np.int64)
        assert np.abs(noise).max() <= 21
        w1, w_rest = noisy[0].astype(object), w_rest - noise
    sums = (x1 @ w1.T).astype(np.float64)
    if high:
        w2, w2_units, _ = encode(w_rest, matrix_norm)
        x2, x2_units, _ = encode(x_rest, input_norm)
        w2 = w2 if noisy is None else noisy[1].astype(object)
        first, second = (x2 @ w1.T).astype(np.float64), (x1 @ w2.T).astype(np.float64)
        sums += first * x2_units[:, None] + second * w2_units
    if noisy is not None:
        grid = 2.0 ** math.floor(math.log2(2.5251 * math.sqrt(len(factors)))) if high else 2.0**19
        sums = np.rint(sums / grid) * grid
    return sums * (w_units / least) * x_units[:, None]
