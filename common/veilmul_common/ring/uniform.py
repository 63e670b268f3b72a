"""Uniform polynomials that are public: a key's AES stream, and their spectra."""

import threading
import weakref
from collections.abc import Callable

import numpy as np

from veilmul_common.arrays import Words
from veilmul_common.jit.threads import share_out
from veilmul_common.protocol.keystream import Keystream
from veilmul_common.protocol.params import MAX_FEATURES, RING_DEGREE
from veilmul_common.ring.polynomials import EXACT, Polynomials, padded

_ROWS_AT_ONCE = 64


class PublicPolynomials:
    """One uniform polynomial for each input, as many as are asked for, all from one public key."""

    def __init__(self, key: bytes, on_allocation: Callable[[Polynomials, int], None]) -> None:
        """`on_allocation(owner, bytes)` hears of the memory that spectra take."""
        self._key = key
        self._on_allocation = on_allocation
        self._lock = threading.Lock()
        # Runs of adjacent inputs. A matrix keeps alive those that it reaches into.
        self._runs: list[weakref.ref[Polynomials]] = []

    def write_rows(self, words: Words, first_row: int, first_column: int = 0) -> None:
        """Fill `words` with coefficients. The same place always gives the same word."""
        stream = Keystream(self._key)
        for row, target in enumerate(words, first_row):
            stream.seek((row << 32) + first_column // 2)
            stream.fill(target)

    @property
    def inputs(self) -> int:
        """How many have their spectra in memory."""
        return sum(run.columns for run in self._living(MAX_FEATURES))

    def spectra(self, inputs: int) -> list[Polynomials]:
        with self._lock:
            runs = self._living(inputs)
            have = sum(run.columns for run in runs)
            if have < inputs:
                runs.append(self._new_run(have, inputs - have))
                self._runs = [weakref.ref(run) for run in runs]
            return runs

    def _new_run(self, first_column: int, columns: int) -> Polynomials:
        run = Polynomials(columns, EXACT)
        self._on_allocation(run, Polynomials.nbytes(run.columns, EXACT))

        def fill_some(slabs: range) -> None:
            words = np.empty((_ROWS_AT_ONCE, run.columns), np.uint64)
            for slab in slabs:
                self.write_rows(words, slab * _ROWS_AT_ONCE, first_column)
                run.fill(slab * _ROWS_AT_ONCE, words)

        share_out(fill_some, RING_DEGREE // _ROWS_AT_ONCE, grain=8)
        run.transform()
        return run

    def _living(self, inputs: int) -> list[Polynomials]:
        runs: list[Polynomials] = []
        for reference in self._runs:
            run = reference()
            if run is None or sum(earlier.columns for earlier in runs) >= padded(inputs):
                break
            runs.append(run)
        return runs
