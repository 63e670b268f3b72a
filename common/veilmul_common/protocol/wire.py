"""Messages on the wire: ordinary protobuf, whose large `values` field is never copied twice."""

import ctypes
from typing import NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from veilmul_common import veilmul_pb2 as pb
from veilmul_common.arrays import Array, Bytes
from veilmul_common.errors import IntegrityError
from veilmul_common.protocol import words
from veilmul_common.protocol.geometry import Geometry

SERVICE = "veilmul.v1.Veilmul"
CHUNK_BYTES = 1 << 20

_VALUES_TAG = b"\x0a"  # field 1, length-delimited
_LONGEST_LENGTH = 5

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyBytes_AsString", ctypes.pythonapi)
)

_Message = TypeVar("_Message", bound=Message)


class MatrixBlock(NamedTuple):
    """One part of an upload: its bytes, or else the seed that they come from."""

    rows: int
    columns: int
    values: Bytes
    seed: bytes = b""

    @classmethod
    def of(cls, integers: Array, value_bytes: int) -> "MatrixBlock":
        rows, columns = integers.shape
        return cls(rows, columns, words.pack(integers.astype(np.uint64), value_bytes))


def keep_freed_buffers() -> None:
    """Have malloc reuse message buffers, which saves a fifth of a large call's CPU time.

    glibc gives freed memory back to the kernel, to fault it in again, until it has seen a block as
    large as this freed (see mallopt(3)). The block is never touched, so it costs nothing.
    """
    np.empty(31 << 20, np.uint8)


def frame(values: Bytes, header: Message | None = None) -> bytes:
    """Serialise `header` as if its `values` field held `values`."""
    if values.size < CHUNK_BYTES // 4:
        before, after = _around(values.size, header)
        return b"".join((before, values.data, after))
    message, place = blank_frame(values.size, header)
    place[:] = values  # unlike `join`, NumPy lets go of the GIL for this
    return message


def blank_frame(size: int, header: Message | None = None) -> tuple[bytes, Bytes]:
    """A message, and its `values`, all of which the caller must write before it is used.

    gRPC takes only `bytes`. Python's C API lets a new one be filled in. That saves a copy, which
    is 4% of the client's CPU time in a call of 4096 rows at width 4096.
    """
    before, after = _around(size, header)
    message = _new_bytes(None, len(before) + size + len(after))
    raw = np.asarray(_Writable(message))
    raw.data[: len(before)], raw.data[len(before) + size :] = before, after
    return message, raw[len(before) : len(before) + size]


def _around(size: int, header: Message | None) -> tuple[bytearray, bytes]:
    """What comes before and after values of this size."""
    before = bytearray(_VALUES_TAG)
    while size > 0x7F:
        before.append(size & 0x7F | 0x80)
        size >>= 7
    before.append(size)
    return before, b"" if header is None else header.SerializeToString()


class _Writable:
    def __init__(self, message: bytes) -> None:
        self._message = message  # lives as long as any array on it
        self.__array_interface__ = {
            "shape": (len(message),), "typestr": "|u1", "data": (_address(message), False),
        }  # fmt: skip


def unframe(data: bytes, kind: type[_Message]) -> tuple[Bytes, _Message]:
    """Split a message into a view of its `values` and its other fields, or raise DecodeError."""
    start = length = 0
    if data.startswith(_VALUES_TAG):
        for index, byte in enumerate(data[1 : 1 + _LONGEST_LENGTH]):
            length |= (byte & 0x7F) << (7 * index)
            if byte < 0x80:
                start = index + 2
                break
        if not start or start + length > len(data):
            raise DecodeError("the values field is cut short")
    return np.frombuffer(data, np.uint8, length, start), kind.FromString(data[start + length :])


def reply_rows(values: Bytes, rows: int, row_bytes: int) -> Bytes:
    """A reply's values with a row for each of the request's, or IntegrityError."""
    if values.size != rows * row_bytes:
        raise IntegrityError(f"a reply has {values.size:,} bytes where {rows * row_bytes:,} belong")
    return values.reshape(rows, row_bytes)


def geometry_message(geometry: Geometry) -> pb.Convolution:
    return pb.Convolution(**vars(geometry))


def read_geometry(message: pb.Convolution) -> Geometry:
    """A geometry that makes sense, or DecodeError."""
    pairs = [message.size, message.kernel, message.stride, message.padding, message.dilation]
    channels = message.in_channels, message.out_channels
    if all(len(pair) == 2 and (pair is pairs[3] or min(pair) > 0) for pair in pairs):
        geometry = Geometry(*channels, message.groups, *((pair[0], pair[1]) for pair in pairs))
        in_groups = message.groups and all(n and n % message.groups == 0 for n in channels)
        if in_groups and min(geometry.out_size) > 0:
            return geometry
    raise DecodeError("not a convolution")
