"""Uniform polynomials that are public: a seed's AES stream, and their spectra."""

import threading
import weakref
from collections.abc import Callable

from veilmul_common.arrays import Bytes
from veilmul_common.jit.threads import share_out
from veilmul_common.protocol.keystream import seeded_rows
from veilmul_common.protocol.params import MAX_FEATURES, RING_DEGREE
from veilmul_common.ring.polynomials import Polynomials, exact_limbs, padded

_ROWS_AT_ONCE = 64


class PublicPolynomials:
    """One uniform polynomial for each input, as many as are asked for, all from one public seed."""

    def __init__(
        self, seed: bytes, word_bytes: int, on_allocation: Callable[[Polynomials, int], None]
    ) -> None:
        """`on_allocation(owner, bytes)` hears of the memory that spectra take."""
        self.seed = seed
        self._word_bytes, self._limbs = word_bytes, exact_limbs(word_bytes)
        self._on_allocation = on_allocation
        self._lock = threading.Lock()
        # Runs of adjacent inputs. A matrix keeps alive those that it reaches into.
        self._runs: list[weakref.ref[Polynomials]] = []

    def coefficients(self, rows: range, inputs: range) -> Bytes:
        """A row of bytes for each of those coefficients, with a word for each of those inputs."""
        places = range(inputs.start * self._word_bytes, inputs.stop * self._word_bytes)
        return seeded_rows(self.seed, rows, places)

    def memory_for(self, inputs: int) -> int:
        return Polynomials.nbytes(inputs, self._limbs)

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
        run = Polynomials(columns, self._limbs)
        self._on_allocation(run, self.memory_for(columns))
        inputs = range(first_column, first_column + run.columns)

        def fill_some(slabs: range) -> None:
            for first in (slab * _ROWS_AT_ONCE for slab in slabs):
                rows = range(first, first + _ROWS_AT_ONCE)
                run.fill_from_bytes(first, self.coefficients(rows, inputs))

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
