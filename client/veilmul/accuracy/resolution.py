"""Outputs that fixed point would lose, because they read only features far below a row's largest.

A dense matrix row reads every feature, so it has none. Rows with few weights are cheap to keep, and
their lost outputs are recomputed here. For other rows with gaps, a loss raises InputError, unless
chance explains it: even Gaussian data has a tiny value now and then. None of this changes what is
sent, and it all comes after a call's last reply, since its running time depends on the data.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from veilmul.secret.encoding import Codec
from veilmul.support.arrays import Rows
from veilmul_common.arrays import Array, Floats, Words
from veilmul_common.errors import InputError
from veilmul_common.jit import inlined, kernel, wide_vectors
from veilmul_common.jit.lanes import popcount
from veilmul_common.protocol import balance
from veilmul_common.protocol.params import INPUT_NORM, MATRIX_NORM
from veilmul_common.sizes import ceil_div

Indices = NDArray[np.int64]

_SLAB_VALUES = 1 << 18
_FEW_WEIGHTS = 32
_RECOMPUTE_BELOW = 1024  # times the error
_LOST_BELOW = 64  # times the error
_FAINT_WEIGHT = 2.0**-7  # of a row's typical weight; under 1% of Gaussian weights are
_NO_WEIGHT = 2.0**-30
_SURPRISE_LIMIT = 20.0  # chance reaches this in about one call in e^20


class Sketch(NamedTuple):
    """A summary of each output, which mostly suffices to see that it reads a loud feature."""

    gaps: Indices  # how many features it does not read, the most first
    word: Indices  # the group of 64 features in which it reads most
    bits: Words  # which of those


class Resolution:
    """A record of which features the matrix's sparse rows read."""

    def __init__(self, matrix: Array, codec: Codec) -> None:
        self.codec = codec
        outputs, inputs = matrix.shape
        scales = balance.reciprocal(codec.factors)
        typical = codec.units * balance.smallest(codec.factors)
        typical *= MATRIX_NORM / math.sqrt(inputs)
        weights, absent, faint = _count_weights(matrix, scales, typical).T

        self.few = np.flatnonzero((weights > 0) & (weights <= _FEW_WEIGHTS))
        self.starts = np.concatenate(([0], np.cumsum(weights[self.few])))
        self.columns = np.empty(self.starts[-1], np.int64)
        self.weights = np.empty(self.starts[-1])
        for row, start, stop in zip(self.few, self.starts, self.starts[1:], strict=False):
            self.columns[start:stop] = np.flatnonzero(matrix[row])
            self.weights[start:stop] = matrix[row, self.columns[start:stop]]

        # In a row with few faint weights they are accidents, and only absent ones are gaps.
        structured = faint * 8 >= inputs
        unused = np.count_nonzero(codec.factors == 0)
        gapped = np.flatnonzero((weights > _FEW_WEIGHTS) & (structured | (absent > unused)))
        reads = np.zeros((len(gapped), ceil_div(inputs, 64)), np.uint64)
        for bits, row in zip(reads.view(np.uint8), gapped, strict=True):
            least = typical[row] * (_FAINT_WEIGHT if structured[row] else _NO_WEIGHT)
            packed = np.packbits(np.abs(matrix[row]) * scales >= least, bitorder="little")
            bits[: len(packed)] = packed
        counts = np.bitwise_count(reads)
        gaps = inputs - counts.sum(axis=1, dtype=np.int64)
        order = np.argsort(-gaps, kind="stable")
        self.gapped, self.reads, fullest = gapped[order], reads[order], counts.argmax(axis=1)[order]
        self.sketch = Sketch(gaps[order], fullest, reads[order, fullest])
        self.surprise_limit = _SURPRISE_LIMIT + math.log(outputs)

    def mend(self, rows: Rows, row_units: Floats, out: Array) -> None:
        """Recompute the lost outputs of a finished call, or raise InputError for them."""
        if not (self.few.size or self.gapped.size):
            return
        watch, step = LossWatch(self), max(1, _SLAB_VALUES // rows.width)
        for start in range(0, rows.count, step):
            stop = min(start + step, rows.count)
            watch.inspect(start, rows.read(start, stop), row_units[start:stop], out[start:stop])
        watch.conclude()


class LossWatch:
    """One call's watch for lost outputs. `inspect` every chunk, then `conclude`."""

    def __init__(self, resolution: Resolution) -> None:
        self._resolution = resolution
        self._rows = 0
        self._surprise = np.zeros(len(resolution.gapped))
        # For each gapped output: how often it was lost; then the row, its largest feature and the
        # largest that the output reads, of one such time.
        self._losses = np.zeros((len(resolution.gapped), 4), np.int64)

    def inspect(self, first_row: int, x: Array, row_units: Floats, out: Array) -> None:
        known, codec = self._resolution, self._resolution.codec
        errors = codec.error * codec.units
        if known.few.size:
            _recompute(
                x, row_units, errors * _RECOMPUTE_BELOW,
                known.few, known.starts, known.columns, known.weights, out,
            )  # fmt: skip
        if known.gapped.size:
            drowned = _LOST_BELOW * codec.error / MATRIX_NORM
            typical = INPUT_NORM / math.sqrt(x.shape[1])
            self._rows += len(out)
            _find_losses(
                x, codec.factors, row_units, drowned, typical, errors * _LOST_BELOW,
                known.gapped, known.sketch, known.reads, out, first_row,
                self._surprise, self._losses,
            )  # fmt: skip

    def conclude(self) -> None:
        times = self._losses[:, 0]
        if not times.any():
            return
        # What chance alone would give for picking the `times` smallest of this many rows.
        by_chance = times * (2 + np.log(self._rows / np.maximum(times, 1)))
        lost = np.flatnonzero(self._surprise - by_chance > self._resolution.surprise_limit)
        if lost.size:
            first = lost[np.argmin(self._resolution.gapped[lost])]
            _, row, large, small = self._losses[first]
            raise InputError(
                f"{lost.size} output(s) would be lost in rounding error. In row {row}, output "
                f"{self._resolution.gapped[first]} reads only features such as {small} that are "
                f"far smaller than feature {large}. Give each feature's typical size with "
                "upload(w, input_scale=...)."
            )


@kernel
def _count_weights(matrix: Array, scales: Floats, typical: Floats) -> Indices:
    """For each row, how many weights are not zero, are absent and are faint."""
    counts = np.empty((matrix.shape[0], 3), np.int64)
    for i in range(matrix.shape[0]):
        row, none, little = matrix[i], typical[i] * _NO_WEIGHT, typical[i] * _FAINT_WEIGHT
        weights = absent = faint = 0
        for j in range(row.size):
            size = abs(row[j]) * scales[j]
            weights += row[j] != 0
            absent += size < none
            faint += size < little
        counts[i] = weights, absent, faint
    return counts


@kernel
def _recompute(
    x: Array,
    row_units: Floats,
    limits: Floats,
    outputs: Indices,
    starts: Indices,
    columns: Indices,
    weights: Floats,
    out: Array,
) -> None:
    for t in range(out.shape[0]):
        for n, i in enumerate(outputs):
            limit = limits[i] * row_units[t]
            if abs(out[t, i]) < 2 * limit:
                total = size = 0.0
                for at in range(starts[n], starts[n + 1]):
                    term = weights[at] * x[t, columns[at]]
                    total += term
                    size = max(size, abs(term))
                if size < limit:  # or the result is small because large terms cancel
                    out[t, i] = total


@kernel
def _find_losses(
    x: Array,
    factors: Floats,
    row_units: Floats,
    drowned: float,
    typical: float,
    limits: Floats,
    outputs: Indices,
    sketch: Sketch,
    reads: Words,
    out: Array,
    first_row: int,
    surprise: Floats,
    losses: Indices,
) -> None:
    """An output with fewer gaps than a row has loud features reads one, so most rows end early."""
    wide_vectors()
    gaps, fullest, fullest_reads = sketch
    sizes = np.zeros(reads.shape[1] * 64)
    loud, quiet = np.empty(reads.shape[1], np.uint64), np.empty(reads.shape[1], np.uint64)
    for t in range(out.shape[0]):
        loud_count = np.int64(0)
        for word in range(loud.size):
            for j in range(np.uint64(64 * word), np.uint64(min(64 * word + 64, factors.size))):
                sizes[j] = abs(x[t, j]) * factors[j]
            loud[word], quiet[word] = _classify(sizes[64 * word :], drowned * row_units[t])
            loud_count += np.int64(popcount(loud[word]))
            if loud_count > gaps[0]:
                break
        if loud_count > gaps[0] or not quiet.any():
            continue
        for n, i in enumerate(outputs):
            if loud_count > gaps[n]:
                break
            if (
                fullest_reads[n] & loud[fullest[n]]
                or abs(out[t, i]) >= 8 * limits[i] * row_units[t]
            ):
                continue
            count, small = _largest_if_all_quiet(reads, n, loud, quiet, sizes)
            if count:
                # Minus the log of the chance that features of the typical size are all so small.
                surprise[n] += count * (math.log(typical * row_units[t]) - math.log(sizes[small]))
                if not losses[n, 0]:
                    losses[n, 1:] = first_row + t, np.argmax(sizes), small
                losses[n, 0] += 1


@inlined
def _classify(sizes: Floats, limit: float) -> tuple[np.uint64, np.uint64]:
    """Of the first 64 sizes, bits for those that reach `limit` and for other non-zero ones."""
    loud = present = np.uint64(0)
    for bit in range(64):
        loud |= np.uint64(sizes[bit] >= limit) << np.uint64(bit)
        present |= np.uint64(sizes[bit] > 0) << np.uint64(bit)
    return loud, present & ~loud


@kernel
def _largest_if_all_quiet(
    reads: Words, n: int, loud: Words, quiet: Words, sizes: Floats
) -> tuple[int, int]:
    """How many quiet features an output reads, and the largest; none if it reads a loud one."""
    count, largest = 0, -1
    for word in range(loud.size):
        if reads[n, word] & loud[word]:
            return 0, -1
    for word in range(quiet.size):
        bits = reads[n, word] & quiet[word]
        while bits:
            others = bits & (bits - np.uint64(1))
            feature = 64 * word + np.int64(popcount(bits - others - np.uint64(1)))
            if not count or sizes[feature] > sizes[largest]:
                largest = int(feature)
            count, bits = count + 1, others
    return count, largest
