"""Lattice pads: secret-key Ring-LWE, with the polynomial running along the rows of the batch.

With a public polynomial a_j for each input and the hint h = W·a, one fresh ternary s gives a block
of pads R[t, j] = (a_j·s)[t] + e and their products (W·R)[t, i] = (h_i·s)[t], by FFT.
"""

import threading
import weakref

import numpy as np

from veilmul.parallel import share_out
from veilmul.secret import entropy
from veilmul.secret.budget import Budget
from veilmul.secret.pads import Pads, PadSource
from veilmul.secret.ring import APPROXIMATE, EXACT, Polynomials, padded, secret_spectrum
from veilmul_common.jit import Words
from veilmul_common.keystream import Keystream
from veilmul_common.params import MAX_FEATURES, RING_DEGREE

_ROWS_AT_ONCE = 64


class PublicPolynomials:
    """The uniform polynomials a_j, drawn by the client and shared by all its matrices."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._key = entropy.fresh_key()
        self._lock = threading.Lock()
        # Runs of adjacent inputs. A matrix keeps alive those that it reaches into.
        self._runs: list[weakref.ref[Polynomials]] = []

    def write_rows(self, words: Words, first_row: int, first_column: int = 0) -> None:
        """Some coefficients of a. The same place always gives the same word."""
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
        self._budget.charge(run, Polynomials.nbytes(run.columns, EXACT), fixed=True)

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


class LatticePads(PadSource):
    """Usable once `hint` has been filled with checked rows of W·a, and transformed."""

    smallest_block = 16
    # Any block reads all the spectra, which takes longer than the rest of a block of 128 rows.
    least_ahead, most_ahead = 128, RING_DEGREE
    fixed_sizes = True

    def __init__(self, public: PublicPolynomials, outputs: int, inputs: int, budget: Budget):
        super().__init__(outputs, inputs)
        self.largest_block = RING_DEGREE
        self._public = public.spectra(inputs)
        self.hint = Polynomials(outputs, APPROXIMATE)
        budget.charge(self.hint, self.hint_bytes(outputs), fixed=True)

    @staticmethod
    def hint_bytes(outputs: int) -> int:
        return Polynomials.nbytes(outputs, APPROXIMATE)

    def fill(self, pads: Pads) -> None:
        secret = secret_spectrum(entropy.ternary())
        column = 0
        for run in self._public:
            run.multiply(secret, pads.inputs, column, noisy=True)
            column += run.columns
        self.hint.multiply(secret, pads.outputs, noisy=False)
