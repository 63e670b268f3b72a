"""The negacyclic FFT in float64, on eight polynomials at a time.

A real polynomial mod X^N + 1 folds into a complex one mod X^(N/2) − i: coefficient t + N/2 becomes
the imaginary part of coefficient t. Each level of the transform splits X^2m − c into X^m − √c and
X^m + √c. Numbering those factors as a heap, `ROOTS[node]` is that √c. The spectrum stays in the
order of the leaves, where the sum of k neighbours belongs to every k-th coefficient.

A transform is eight parts, each small enough for the first-level cache, and three levels that join
them. The inverse leaves those to its caller, which can then use the result straight from registers.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from veilmul_common.arrays import Floats
from veilmul_common.jit import inlined, kernel
from veilmul_common.jit.lanes import load, prefetch_line, store, times_i
from veilmul_common.protocol.params import RING_DEGREE

POINTS = RING_DEGREE // 2
PARTS = 8

Complex = NDArray[np.complex128]


def _roots() -> Complex:
    turns = [0.0, 1 / 8]  # the root node's c is i, a quarter turn
    for node in range(2, POINTS):
        turns.append(turns[node // 2] / 2 + node % 2 / 4)
    return np.exp(2j * np.pi * np.array(turns))


ROOTS = _roots()


@kernel
def forward(points: Floats, roots: Complex) -> None:
    """Turn POINTS folded coefficients into their spectrum, in place."""
    size = POINTS // PARTS
    for at in range(POINTS // 2):
        low, high = load(points, at), load(points, at + POINTS // 2) * roots[1]
        store(points, at, low + high)
        store(points, at + POINTS // 2, low - high)
    for half in range(2):
        _split_in_four(points, half * 4 * size, size, _twiddles(roots, 2 + half))
    for part in range(PARTS):
        nodes = 1
        while nodes < size:
            step = size // (4 * nodes)
            for node in range(nodes):
                twiddles = _twiddles(roots, (PARTS + part) * nodes + node)
                _split_in_four(points, part * size + 4 * node * step, step, twiddles)
            nodes *= 4


@inlined
def invert_part(
    points: Floats, part: int, size: int, roots: Complex, upcoming: Floats, line: int
) -> None:
    """The inverse's levels within one part, in place. Its result is `PARTS * size` times too large.

    Meanwhile `upcoming` is fetched from `line` on, or memory would be idle while this computes.
    """
    step, nodes = 1, size // 4
    while nodes:
        for node in range(nodes):
            twiddles = _inverse_twiddles(roots, (PARTS + part) * nodes + node)
            first = part * size + 4 * node * step
            for at in range(first, first + step):
                prefetch_line(upcoming, line)
                prefetch_line(upcoming, line + 1)
                line += 2
                for n, value in enumerate(_join_four(points, at, step, twiddles)):
                    store(points, at + n * step, value)
        step, nodes = 4 * step, nodes // 4
    if step < size:
        root = roots[PARTS + part].conjugate()
        for at in range(part * size, part * size + step):
            low, high = load(points, at), load(points, at + step)
            store(points, at, low + high)
            store(points, at + step, (low - high) * root)


@inlined
def joining_twiddles(roots: Complex) -> Any:
    return roots[1].conjugate(), _inverse_twiddles(roots, 2), _inverse_twiddles(roots, 3)


@inlined
def join_parts(points: Floats, at: int, size: int, twiddles: Any, out: Floats) -> None:
    """The inverse's last three levels. `out` gets the points `at`, `at + size` and so on."""
    lows = _join_four(points, at, size, twiddles[1])
    highs = _join_four(points, at + 4 * size, size, twiddles[2])
    for n in range(4):
        store(out, n, lows[n] + highs[n])
        store(out, n + 4, (lows[n] - highs[n]) * twiddles[0])


@inlined
def _twiddles(roots: Complex, node: int) -> Any:
    """For a node and its two children. The second child's root is i times the first's."""
    return roots[node], roots[2 * node], roots[node] * roots[2 * node]


@inlined
def _inverse_twiddles(roots: Complex, node: int) -> Any:
    upper, lower, both = _twiddles(roots, node)
    return upper.conjugate(), lower.conjugate(), both.conjugate()


@inlined
def _split_in_four(points: Floats, first: int, step: int, twiddles: Any) -> None:
    upper, lower, both = twiddles
    for at in range(first, first + step):
        a, b = load(points, at), load(points, at + step) * lower
        c, d = load(points, at + 2 * step) * upper, load(points, at + 3 * step) * both
        left, right, even, turned = a + c, a - c, b + d, times_i(b - d)
        store(points, at, left + even)
        store(points, at + step, left - even)
        store(points, at + 2 * step, right + turned)
        store(points, at + 3 * step, right - turned)


@inlined
def _join_four(points: Floats, at: int, step: int, twiddles: Any) -> Any:
    upper, lower, both = twiddles
    a, b = load(points, at), load(points, at + step)
    c, d = load(points, at + 2 * step), load(points, at + 3 * step)
    left, right, odd, turned = a + b, c + d, a - b, times_i(c - d)
    return left + right, (odd - turned) * lower, (left - right) * upper, (odd + turned) * both
