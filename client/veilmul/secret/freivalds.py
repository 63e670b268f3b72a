"""Freivalds' check: with secret r and u = rᵀW, a right y = W·x has r·y = u·x mod 2^64."""

import numpy as np

from veilmul.secret import entropy
from veilmul_common.arrays import Array, Bytes, Words
from veilmul_common.errors import IntegrityError
from veilmul_common.ring import wide
from veilmul_common.ring.matrices import combine_rows, project_rows
from veilmul_common.ring.wide import WideWords

_NOTHING = np.empty((0, 0), np.uint64)


class Check:
    """The check vectors of one matrix. `absorb` each of its entries once before use.

    On plain integers, which are off by less than 2^40, two uniform vectors let a wrong row pass
    with probability at most 2^-50. Full words can be off by 2^63, which a uniform vector misses
    half the time; `of_words` adds an odd vector, which misses no single wrong word.
    """

    def __init__(self, outputs: int, inputs: int, *, of_words: bool = False) -> None:
        self.r = _vectors(outputs, of_words=of_words)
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

    def verify(self, sent: Words, reply: Words, word_bits: int, what: str) -> None:
        """Raise IntegrityError unless `reply` is W·sent in the low `word_bits` bits."""
        spare = np.uint64(64 - word_bits)
        require_equal(
            project_rows(reply, self.r) << spare, project_rows(sent, self.u) << spare, what
        )


class StackCheck:
    """A `Check` of words for a hidden matrix's stack, with u and all sums at the word's width."""

    def __init__(self, outputs: int, inputs: int, word_bytes: int) -> None:
        self._width = word_bytes
        self._r = WideWords.of(_vectors(outputs, of_words=True))
        self._u = WideWords(*np.zeros((2, 3, inputs), np.uint64))

    def absorb(self, block: Bytes, first_row: int, first_column: int) -> None:
        lows, tops = wide.combine_rows(self._r, first_row, block, self._width)
        if self._width == 8:  # such words are read as tops, and so will those that u multiplies be
            lows, tops = WideWords.of(tops)
        place = np.s_[:, first_column : first_column + tops.shape[1]]
        before = WideWords(self._u.lows[place], self._u.tops[place] + tops)
        self._u.lows[place], self._u.tops[place] = before.plus(lows.view(np.int64))

    def expect(self, sent: Bytes) -> Words:
        """What `verified` must find in the products of these rows."""
        return wide.project_rows(sent, self._width, self._u, wide.halves(1), _NOTHING)

    def verified(self, reply: Bytes, expected: Words, factor: int = 1) -> Words:
        """The top 64 bits of each word times `factor`, or IntegrityError."""
        tops = np.empty((len(reply), self._r.tops.shape[1]), np.uint64)
        found = wide.project_rows(reply, self._width, self._r, wide.halves(factor), tops)
        require_equal(found, expected, "a product with a hidden matrix")
        return tops


def _vectors(outputs: int, *, of_words: bool) -> Words:
    r = entropy.uniform_words(3 if of_words else 2, outputs)
    r[2:] |= np.uint64(1)
    return r


def require_equal(found: Words, expected: Words, what: str) -> None:
    if found.tobytes() != expected.tobytes():
        raise IntegrityError(f"{what} failed its check: the server's answer is wrong")
