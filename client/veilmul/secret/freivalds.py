"""Freivalds' check: with secret r and u = rᵀW, a right y = W·x has r·y = u·x mod 2^64."""

import numpy as np

from veilmul.secret import entropy
from veilmul_common.arrays import Array, Words
from veilmul_common.errors import IntegrityError
from veilmul_common.ring.matrices import combine_rows, project_rows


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
