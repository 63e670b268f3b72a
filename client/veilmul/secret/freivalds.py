"""Freivalds' check: with secret r and u = rᵀW, a right y = W·x has r·y = u·x mod 2^64."""

import numpy as np

from veilmul.secret import entropy
from veilmul_common.errors import IntegrityError
from veilmul_common.jit import Array, Words, kernel, wide_vectors


class Check:
    """The check vectors of one matrix. `absorb` each of its entries once before use.

    On plain integers, which are off by less than 2^40, two uniform vectors let a wrong row pass
    with probability at most 2^-50. Full words can be off by 2^63, which a uniform vector misses
    half the time; `of_words` adds an odd vector, which misses no single wrong word.
    """

    def __init__(self, outputs: int, inputs: int, *, of_words: bool = False) -> None:
        self.r = entropy.uniform_words(3 if of_words else 2, outputs)
        self.r[2:] |= np.uint64(1)
        self.u = np.zeros((len(self.r), inputs), np.uint64)

    def absorb(self, block: Array, first_row: int = 0, first_column: int = 0) -> None:
        rows, columns = block.shape
        r = np.ascontiguousarray(self.r[:, first_row : first_row + rows])
        self.u[:, first_column : first_column + columns] += combine_rows(r, block)

    def absorb_rows(self, rows: Array, first_row: int = 0, groups: int = 1) -> None:
        """Whole rows. In a grouped kernel, each group's rows have their own part of u."""
        in_group = self.r.shape[1] // groups
        for group in range(first_row // in_group, (first_row + len(rows) - 1) // in_group + 1):
            start = max(group * in_group, first_row)
            block = rows[start - first_row : (group + 1) * in_group - first_row]
            self.absorb(block, start, group * rows.shape[1])

    def expect(self, inputs: Array) -> Words:
        """What `verify` must find in the products of these rows."""
        return project_rows(inputs, self.u)

    def verify(self, outputs: Array, expected: Words, what: str) -> None:
        require_equal(project_rows(outputs, self.r), expected, what)


def require_equal(found: Words, expected: Words, what: str) -> None:
    if found.tobytes() != expected.tobytes():
        raise IntegrityError(f"{what} failed its check: the server's answer is wrong")


@kernel
def combine_rows(vectors: Words, matrix: Array) -> Words:
    """`vectors @ matrix` mod 2^64."""
    wide_vectors()
    sums = np.zeros((vectors.shape[0], matrix.shape[1]), np.uint64)
    for i in range(matrix.shape[0]):
        row = matrix[i]
        for v in range(vectors.shape[0]):
            weight, total = vectors[v, i], sums[v]
            for j in range(row.size):
                total[j] += weight * np.uint64(row[j])
    return sums


@kernel
def project_rows(rows: Array, vectors: Words) -> Words:
    """`rows @ vectors.T` mod 2^64, for two or three vectors."""
    wide_vectors()
    sums, last = np.empty((rows.shape[0], vectors.shape[0]), np.uint64), vectors.shape[0] - 1
    for t in range(rows.shape[0]):
        first = second = third = np.uint64(0)
        for j in range(rows.shape[1]):
            value = np.uint64(rows[t, j])
            first += vectors[0, j] * value
            second += vectors[1, j] * value
            third += vectors[last, j] * value
        sums[t, 0], sums[t, 1], sums[t, last] = first, second, third
    return sums
