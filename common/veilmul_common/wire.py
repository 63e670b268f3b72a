"""Messages on the wire: ordinary protobuf, whose large `values` field is never copied twice."""

from typing import TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from veilmul_common import veilmul_pb2 as pb
from veilmul_common.geometry import Geometry
from veilmul_common.jit import Bytes

SERVICE = "veilmul.v1.Veilmul"
CHUNK_BYTES = 1 << 20

_VALUES_TAG = b"\x0a"  # field 1, length-delimited
_LONGEST_LENGTH = 5

_Message = TypeVar("_Message", bound=Message)


def keep_freed_buffers() -> None:
    """Have malloc reuse message buffers, which saves a fifth of a large call's CPU time.

    glibc gives freed memory back to the kernel, to fault it in again, until it has seen a block as
    large as this freed (see mallopt(3)). The block is never touched, so it costs nothing.
    """
    np.empty(31 << 20, np.uint8)


def frame(values: Bytes, header: Message | None = None) -> bytes:
    """Serialise `header` as if its `values` field held `values`."""
    prefix, length = bytearray(_VALUES_TAG), values.size
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return b"".join((prefix, values.data, b"" if header is None else header.SerializeToString()))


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
