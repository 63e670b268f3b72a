"""Instructions that rearrange 64 bytes at a time. Each place is an array and an index into it."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_BYTES = ir.VectorType(ir.IntType(8), 64)
_ORDER = ir.VectorType(ir.IntType(32), 64)


def byte_shuffler(order: Sequence[int | None]) -> Any:
    """An intrinsic `(target, to, source, start)` that copies bytes in order. None is a zero."""
    places = _ORDER([64 if place is None else place for place in order])

    @intrinsic
    def shuffle(_: Any, target: Any, to: Any, source: Any, start: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            raw = builder.load(_pointer(context, builder, source, *args[2:]), align=1)
            shuffled = builder.shuffle_vector(raw, _BYTES(None), places)
            builder.store(shuffled, _pointer(context, builder, target, *args[:2]), align=1)

        return types.void(target, types.intp, source, types.intp), emit

    return shuffle


def byte_merger(order: Sequence[int]) -> Any:
    """As `byte_shuffler`, with two sources. The second one's bytes are numbered from 64."""

    @intrinsic
    def merge(_: Any, target: Any, to: Any, one: Any, at: Any, other: Any, other_at: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            first = builder.load(_pointer(context, builder, one, *args[2:4]), align=1)
            second = builder.load(_pointer(context, builder, other, *args[4:]), align=1)
            merged = builder.shuffle_vector(first, second, _ORDER(list(order)))
            builder.store(merged, _pointer(context, builder, target, *args[:2]), align=1)

        return types.void(target, types.intp, one, types.intp, other, types.intp), emit

    return merge


def _pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _BYTES.as_pointer())
