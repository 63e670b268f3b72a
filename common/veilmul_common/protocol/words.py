"""Packing 64-bit words into fewer little-endian bytes, and back."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from veilmul_common.arrays import Bytes, Fixed, Words
from veilmul_common.jit import inlined, kernel

_GROUP = 8  # words that are shuffled at a time
_GROUP_BYTES = ir.VectorType(ir.IntType(8), 8 * _GROUP)


def _shuffler(order: list[int]) -> Any:
    """An intrinsic that copies 64 bytes in this order, in which 64 stands for a zero."""

    @intrinsic
    def shuffle(_: Any, target: Any, to: Any, source: Any, start: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            def pointer(kind: Any, array: Any, index: Any) -> Any:
                data = context.make_array(kind)(context, builder, array).data
                return builder.bitcast(builder.gep(data, [index]), _GROUP_BYTES.as_pointer())

            raw = builder.load(pointer(source, *args[2:]), align=1)
            places = ir.VectorType(ir.IntType(32), len(order))(order)
            shuffled = builder.shuffle_vector(raw, _GROUP_BYTES(None), places)
            builder.store(shuffled, pointer(target, *args[:2]), align=1)

        return types.void(target, types.intp, source, types.intp), emit

    return shuffle


def _squeezer(width: int) -> Any:
    return _shuffler([min(at // width * 8 + at % width, 64) for at in range(64)])


def _spreader(width: int) -> Any:
    spare = 8 - width
    return _shuffler([at - (at // 8 + 1) * spare if at % 8 >= spare else 64 for at in range(64)])


_squeeze_3, _squeeze_5, _squeeze_6, _copy = map(_squeezer, (3, 5, 6, 8))
_spread_3, _spread_5, _spread_6 = map(_spreader, (3, 5, 6))


@inlined
def _whole_groups(raw: Bytes, width: int) -> int:
    """Those whose 64 bytes lie within `raw`. Other widths go byte by byte."""
    return max(0, (raw.size - 64) // (_GROUP * width) + 1) if width in (3, 5, 6, 8) else 0


@kernel
def pack_into(words: Words, width: int, raw: Bytes) -> None:
    """Write the low `width` bytes of each word to `raw`, which must hold exactly that."""
    groups = _whole_groups(raw, width)
    for first in range(0, groups * _GROUP, _GROUP):  # each overwrites the excess of the last
        if width == 3:
            _squeeze_3(raw, first * 3, words, first)
        elif width == 5:
            _squeeze_5(raw, first * 5, words, first)
        elif width == 6:
            _squeeze_6(raw, first * 6, words, first)
        else:
            _copy(raw, first * 8, words, first)
    for i in range(groups * _GROUP, words.size):
        for byte in range(width):
            raw[i * width + byte] = words[i] >> np.uint64(8 * byte)


@kernel
def unpack_into(raw: Bytes, width: int, words: Words) -> None:
    """Read `width` bytes into the top of each word, so that all widths wrap at 2^64."""
    groups = _whole_groups(raw, width)
    for first in range(0, groups * _GROUP, _GROUP):
        if width == 3:
            _spread_3(words, first, raw, first * 3)
        elif width == 5:
            _spread_5(words, first, raw, first * 5)
        elif width == 6:
            _spread_6(words, first, raw, first * 6)
        else:
            _copy(words, first, raw, first * 8)
    for i in range(groups * _GROUP, words.size):
        words[i] = 0
        for byte in range(width):
            words[i] |= np.uint64(raw[i * width + byte]) << np.uint64(8 * (8 - width + byte))


def pack(words: Words, width: int) -> Bytes:
    raw = np.empty(words.size * width, np.uint8)
    pack_into(words.ravel(), width, raw)
    return raw


def unpack(raw: Bytes, width: int, rows: int) -> Words:
    words = np.empty(raw.size // width, np.uint64)
    unpack_into(raw, width, words)
    return words.reshape(rows, -1)


def unpack_signed(raw: Bytes, width: int, rows: int) -> Fixed:
    return (unpack(raw, width, rows).view(np.int64) >> (64 - 8 * width)).astype(np.int32)
