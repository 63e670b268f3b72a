"""Keeping the server's freed memory from piling up."""

import ctypes
import platform

from veilmul_common.protocol import wire

_M_ARENA_MAX = -8  # from glibc's malloc.h
_HEAPS = 4


def share_heaps() -> None:
    """Have all threads reuse freed message buffers from a few heaps.

    glibc would make up to eight heaps for each core, and each keeps what it held at its fullest.
    """
    wire.keep_freed_buffers()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _HEAPS)
