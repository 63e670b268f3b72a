"""Vector instructions for Numba kernels. LLVM lowers them to whatever the CPU has.

A `Lanes` value is one complex number for each of eight polynomials: eight real parts, then eight
imaginary parts. An FFT written on it transforms eight polynomials at once, with no shuffling.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function, unpack_tuple, voidptr_t
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import DTypeLike

from veilmul_common.arrays import Array

LANES = 8
POINT = 2 * LANES  # floats in one Lanes value
LINE_BYTES = 64

_VECTOR = ir.VectorType(ir.DoubleType(), POINT)
_LINE = ir.VectorType(ir.IntType(64), LANES)
_INDEX = ir.IntType(32)
_FUSED = ("contract",)  # products are rounded to integers afterwards, so fusing changes no result


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An array that starts on a cache line."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + LINE_BYTES, np.uint8)
    start = -raw.ctypes.data % LINE_BYTES
    return raw[start : start + size].view(dtype).reshape(shape)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_lanes = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _pointer(context: Any, builder: Any, kind: Any, place: Any, vector: Any) -> Any:
    array, index = place
    data = context.make_array(kind)(context, builder, array).data
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [index])


@intrinsic
def load(_: Any, points: Any, index: Any) -> Any:
    """The `index`-th Lanes value of a contiguous float64 array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, points, args, _VECTOR), align=8)

    return _lanes(points, types.intp), emit


@intrinsic
def store(_: Any, points: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _pointer(context, builder, points, args[:2], _VECTOR), align=8)

    return types.void(points, types.intp, _lanes), emit


@intrinsic
def copy_line(_: Any, target: Any, to_line: Any, source: Any, from_line: Any) -> Any:
    """Copy eight words."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = builder.load(_pointer(context, builder, source, args[2:], _LINE), align=8)
        builder.store(value, _pointer(context, builder, target, args[:2], _LINE), align=8)

    return types.void(target, types.intp, source, types.intp), emit


@intrinsic
def stream_line(_: Any, target: Any, to_line: Any, source: Any, from_line: Any) -> Any:
    """As `copy_line`, but past the cache, to an `aligned_empty` array. End with `stream_fence`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = builder.load(_pointer(context, builder, source, args[2:], _LINE), align=8)
        pointer = _pointer(context, builder, target, args[:2], _LINE)
        write = builder.store(value, pointer, align=LINE_BYTES)
        write.set_metadata("nontemporal", builder.module.add_metadata([_INDEX(1)]))

    return types.void(target, types.intp, source, types.intp), emit


@intrinsic
def prefetch_line(_: Any, array: Any, line: Any) -> Any:
    """Start fetching eight words into the second-level cache. Any index is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.bitcast(_pointer(context, builder, array, args, _LINE), voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [voidptr_t, _INDEX, _INDEX, _INDEX])
        prefetch = get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(prefetch, [pointer, _INDEX(0), _INDEX(2), _INDEX(1)])  # read, level 2, data

    return types.void(array, types.intp), emit


@intrinsic
def transpose_square(_: Any, target: Any, to: Any, source: Any, start: Any) -> Any:
    """Transpose 8 × 8 words. Each place is a pair: its first word, and the words to a row."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def row_pointers(kind: Any, array: Any, place: Any) -> list[Any]:
            first, stride = unpack_tuple(builder, place)
            data = context.make_array(kind)(context, builder, array).data
            starts = (builder.add(first, builder.mul(stride, stride.type(n))) for n in range(LANES))
            return [builder.bitcast(builder.gep(data, [at]), _LINE.as_pointer()) for at in starts]

        rows = [builder.load(pointer, align=8) for pointer in row_pointers(source, *args[2:])]
        for _ in range(3):  # three riffles of the upper rows with the lower
            rows = [
                _shuffle(builder, upper, lower, [half + n // 2 + n % 2 * 8 for n in range(8)])
                for upper, lower in zip(rows[:4], rows[4:], strict=True)
                for half in (0, 4)
            ]
        for row, pointer in zip(rows, row_pointers(target, *args[:2]), strict=True):
            builder.store(row, pointer, align=8)

    place = types.UniTuple(types.intp, 2)
    return types.void(target, place, source, place), emit


@intrinsic
def stream_fence(_: Any) -> Any:
    """Make streamed lines visible to other threads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def popcount(_: Any, value: Any) -> Any:
    return value(value), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def _add(_: Any, left: Any, right: Any) -> Any:
    return _lanes(_lanes, _lanes), lambda c, builder, s, args: builder.fadd(*args, flags=_FUSED)


@intrinsic
def _subtract(_: Any, left: Any, right: Any) -> Any:
    return _lanes(_lanes, _lanes), lambda c, builder, s, args: builder.fsub(*args, flags=_FUSED)


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INDEX, len(order))(order))


def _turn(builder: Any, value: Any) -> Any:
    """(real, imaginary) becomes (−imaginary, real)."""
    order = [*range(POINT + LANES, 2 * POINT), *range(LANES)]
    return _shuffle(builder, value, builder.fneg(value), order)


@intrinsic
def times_i(_: Any, value: Any) -> Any:
    return _lanes(_lanes), lambda context, builder, signature, args: _turn(builder, args[0])


@intrinsic
def _multiply(_: Any, value: Any, factor: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def scaled(vector: Any, part: int) -> Any:
            scalar = builder.extract_value(args[1], part)
            first = builder.insert_element(_VECTOR(ir.Undefined), scalar, _INDEX(0))
            return builder.fmul(vector, _shuffle(builder, first, first, [0] * POINT), flags=_FUSED)

        return builder.fadd(scaled(args[0], 0), scaled(_turn(builder, args[0]), 1), flags=_FUSED)

    return _lanes(_lanes, types.complex128), emit


def _define(symbol: Any, implementation: Any) -> None:
    @overload(symbol, strict=False)
    def _(left: Any, right: Any) -> Any:
        return (lambda left, right: implementation(left, right)) if left == _lanes else None


_define(operator.add, _add)
_define(operator.sub, _subtract)
_define(operator.mul, _multiply)
