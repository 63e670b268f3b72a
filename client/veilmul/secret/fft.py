"""The negacyclic FFT in float64, on eight polynomials at a time.

A real polynomial mod X^N + 1 folds into a complex one mod X^(N/2) − i: coefficient t + N/2 becomes
the imaginary part of coefficient t. Each level of the transform splits X^2m − c into X^m − √c and
X^m + √c. Numbering those factors as a heap, `ROOTS[node]` is that √c. The spectrum stays in the
order of the leaves, where the sum of k neighbours belongs to every k-th coefficient.
"""

import numpy as np
from numpy.typing import NDArray

from veilmul.secret.lanes import load, store, times_i
from veilmul_common.jit import Floats, kernel
from veilmul_common.params import RING_DEGREE

POINTS = RING_DEGREE // 2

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
    nodes = 1
    while nodes < POINTS:
        half = POINTS // nodes // 2
        for node in range(nodes):
            root = roots[nodes + node]
            for at in range(2 * node * half, (2 * node + 1) * half):
                low, high = load(points, at), load(points, at + half) * root
                store(points, at, low + high)
                store(points, at + half, low - high)
        nodes *= 2


@kernel
def inverse(points: Floats, count: int, roots: Complex) -> None:
    """Turn a spectrum of `count` points into `count` times its coefficients, in place."""
    step = 1
    while 4 * step <= count:  # two levels a pass, which halves the memory traffic
        nodes = count // (4 * step)
        for node in range(nodes):
            upper = roots[nodes + node].conjugate()
            lower = roots[2 * (nodes + node)].conjugate()  # its sibling's root is i times this
            both = upper * lower
            for at in range(4 * node * step, (4 * node + 1) * step):
                a, b = load(points, at), load(points, at + step)
                c, d = load(points, at + 2 * step), load(points, at + 3 * step)
                left, right, odd, turned = a + b, c + d, a - b, times_i(c - d)
                store(points, at, left + right)
                store(points, at + step, (odd - turned) * lower)
                store(points, at + 2 * step, (left - right) * upper)
                store(points, at + 3 * step, (odd + turned) * both)
        step *= 4
    if step < count:
        root = roots[1].conjugate()
        for at in range(step):
            low, high = load(points, at), load(points, at + step)
            store(points, at, low + high)
            store(points, at + step, (low - high) * root)
