"""Packing 64-bit words into fewer little-endian bytes, and back."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from veilmul_common.jit import Bytes, Fixed, Words, kernel


def _word_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), ir.IntType(64).as_pointer())


@intrinsic
def _load_unaligned(_: Any, raw: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_word_pointer(context, builder, signature, args), align=1)

    return types.uint64(raw, types.intp), emit


@intrinsic
def _store_unaligned(_: Any, raw: Any, offset: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _word_pointer(context, builder, signature, args), align=1)

    return types.void(raw, types.intp, types.uint64), emit


@kernel
def pack_into(words: Words, width: int, raw: Bytes) -> None:
    """Write the low `width` bytes of each word to `raw`, which must hold exactly that."""
    # Whole words are stored, and each overwrites the excess of the one before it.
    whole = max(0, words.size - 7 // width)
    if width == 8:  # a constant stride vectorises
        for i in range(whole):
            _store_unaligned(raw, i * 8, words[i])
    else:
        for i in range(whole):
            _store_unaligned(raw, i * width, words[i])
    for at in range(whole * width, words.size * width):
        raw[at] = words[at // width] >> np.uint64(at % width * 8)


@kernel
def unpack_into(raw: Bytes, width: int, words: Words) -> None:
    """Read `width` bytes into the top of each word, so that all widths wrap at 2^64."""
    whole = max(0, words.size - 7 // width)
    shift = np.uint64(64 - 8 * width)
    if width == 8:
        for i in range(whole):
            words[i] = _load_unaligned(raw, i * 8)
    else:
        for i in range(whole):
            words[i] = _load_unaligned(raw, i * width) << shift
    words[whole:] = 0
    for at in range(whole * width, words.size * width):
        words[at // width] |= np.uint64(raw[at]) << (shift + np.uint64(at % width * 8))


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
