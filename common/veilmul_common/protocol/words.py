"""Packing 64-bit words into fewer little-endian bytes, and back."""

from typing import Any

import numpy as np

from veilmul_common.arrays import Bytes, Fixed, Words
from veilmul_common.jit import inlined, kernel
from veilmul_common.jit.shuffles import byte_shuffler

_GROUP = 8  # words that are shuffled at a time


def _squeezer(width: int) -> Any:
    return byte_shuffler([min(at // width * 8 + at % width, 63) for at in range(64)])


def _spreader(width: int) -> Any:
    spare = 8 - width
    return byte_shuffler(
        [at - (at // 8 + 1) * spare if at % 8 >= spare else None for at in range(64)]
    )


_squeeze_3, _squeeze_5, _copy = map(_squeezer, (3, 5, 8))
_spread_3, _spread_5 = map(_spreader, (3, 5))


@inlined
def _whole_groups(raw: Bytes, width: int) -> int:
    """Those whose 64 bytes lie within `raw`. Other widths go byte by byte."""
    return max(0, (raw.size - 64) // (_GROUP * width) + 1) if width in (3, 5, 8) else 0


@kernel
def pack_into(words: Words, width: int, raw: Bytes) -> None:
    """Write the low `width` bytes of each word to `raw`, which must hold exactly that."""
    groups = _whole_groups(raw, width)
    for first in range(0, groups * _GROUP, _GROUP):  # each overwrites the excess of the last
        if width == 3:
            _squeeze_3(raw, first * 3, words, first)
        elif width == 5:
            _squeeze_5(raw, first * 5, words, first)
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
