"""Taking in what callers pass (NumPy, torch, lists), and handing the same kind back."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from veilmul_common.arrays import Array, Floats
from veilmul_common.errors import InputError
from veilmul_common.jit import kernel, wide_vectors
from veilmul_common.jit.threads import share_out
from veilmul_common.protocol.params import MAX_FEATURES, MAX_MAGNITUDE
from veilmul_common.sizes import ceil_div

_SCAN_VALUES = 1 << 20


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # no tensor exists unless the caller imported torch
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any, name: str) -> Array:
    """An array of real numbers, sharing the caller's memory where it can."""
    if is_tensor(value):
        from veilmul.support.tensors import to_numpy

        value = to_numpy(value, name)
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise InputError(f"{name} has masked entries: fill them first")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        raise InputError(f"{name} must be an array of numbers with rows of equal length") from None
    if array.dtype.kind not in "fiub":
        kind = array.dtype if isinstance(value, np.ndarray | list) else type(value).__name__
        raise InputError(f"{name} must hold real numbers (floats or integers), got {kind}")
    return array


def working_type(dtype: np.dtype[Any]) -> type[np.floating[Any]]:
    return np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64


class Rows:
    """An array of any leading shape and strides, read as rows a few at a time."""

    def __init__(self, array: Array) -> None:
        self.leading = array.shape[:-1]
        self.count = math.prod(self.leading)
        self.width = array.shape[-1]
        self._type = working_type(array.dtype)
        try:
            self._array = array.reshape((self.count, self.width), copy=False)
        except ValueError:
            self._array = array

    def read(self, start: int, stop: int) -> Array:
        """Contiguous float rows. Those past the end are zeros: level 3's filler."""
        if self._array.ndim == 2:
            rows = self._array[start:stop]
        else:
            numbers = np.arange(start, min(stop, self.count))
            rows = self._array[np.unravel_index(numbers, self.leading)]
        if len(rows) < stop - start:
            filled = np.zeros((stop - start, self.width), self._type)
            filled[: len(rows)] = rows
            return filled
        return rows if _is_ready(rows, self._type) else np.array(rows, self._type, order="C")

    def first_unusable(self) -> tuple[int, int] | None:
        """The row and column of the first value that is not finite, or is too large."""
        step, found = max(1, _SCAN_VALUES // self.width), []

        def scan(slabs: range) -> None:
            for start in (slab * step for slab in slabs):
                rows = self.read(start, min(start + step, self.count))
                if _count_unusable(rows):
                    row, column = np.argwhere(unusable(rows))[0]
                    found.append((start + row, column))
                    break

        share_out(scan, ceil_div(self.count, step) if self._array.dtype.kind == "f" else 0, grain=2)
        return min(found, default=None)

    def refuse_non_finite(self, name: str) -> None:
        """Done before anything is sent, so that the server cannot see where a bad value is."""
        if bad := self.first_unusable():
            row, column = bad
            place = ", ".join(map(str, (*np.unravel_index(row, self.leading), column)))
            value = self.read(row, row + 1)[0, column]
            found = f"beyond ±{MAX_MAGNITUDE:g}" if np.isfinite(value) else value
            raise InputError(f"{name}[{place}] is {found}; expected finite numbers")


def unusable(values: Array) -> Array:
    return ~(np.abs(values, dtype=np.float64) <= MAX_MAGNITUDE)


def with_usable_values(x: Array) -> tuple[Rows, Array]:
    """A copy of the rows with ones for unusable values, and NaN for each such row or else 1.

    It takes the same time whatever the values are.
    """
    given = Rows(x)
    rows = given.read(0, given.count)
    usable, row_factors = np.empty_like(rows), np.empty(len(rows), rows.dtype)
    _replace_unusable(rows, usable, row_factors)
    return Rows(usable), row_factors


def read_inputs(x: Array, inputs: int) -> Rows:
    if x.ndim == 0 or x.shape[-1] != inputs:
        raise InputError(f"x has shape {x.shape}; this matrix expects (..., {inputs})")
    rows = Rows(x)
    rows.refuse_non_finite("x")
    return rows


def read_matrix(w: Array, name: str = "w") -> Array:
    """A finite float32 or float64 matrix within the limits."""
    if w.ndim != 2 or not w.size:
        raise InputError(
            f"{name} has shape {w.shape}; expected (outputs, inputs), neither of them 0"
        )
    if max(w.shape) > MAX_FEATURES:
        raise InputError(f"{name} has shape {w.shape}; the limit is {MAX_FEATURES:,} on each side")
    rows = Rows(w)
    matrix = rows.read(0, rows.count)
    Rows(matrix).refuse_non_finite(name)
    return matrix


def read_input_scale(input_scale: ArrayLike, inputs: int) -> Floats:
    scale = as_array(input_scale, "input_scale").astype(np.float64)
    if scale.shape not in ((), (inputs,)):
        raise InputError(f"input_scale has shape {scale.shape}; expected one number or ({inputs},)")
    scale = np.broadcast_to(scale, (inputs,))
    bad = np.flatnonzero(~((scale >= 1 / MAX_MAGNITUDE) & (scale <= MAX_MAGNITUDE)))
    if bad.size:
        raise InputError(f"input_scale[{bad[0]}] must be a positive, finite size")
    return scale


def _is_ready(rows: Array, dtype: type) -> bool:
    return rows.dtype == dtype and rows.flags.c_contiguous and rows.flags.aligned


@kernel
def _count_unusable(rows: Array) -> int:
    wide_vectors()
    values, count = rows.reshape(-1), 0
    for i in range(values.size):
        count += not abs(values[i]) <= MAX_MAGNITUDE
    return count


@kernel
def _replace_unusable(rows: Array, usable: Array, row_factors: Array) -> None:
    wide_vectors()
    for t in range(len(rows)):
        row, target, count = rows[t], usable[t], 0
        for j in range(row.size):
            is_usable = abs(row[j]) <= MAX_MAGNITUDE
            target[j] = row[j] if is_usable else 1
            count += not is_usable
        row_factors[t] = np.nan if count else 1
