"""A hosted model's manifest: its limits, and the pieces that it says the model is made of."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from veilmul_common import models_pb2 as pb
from veilmul_common.errors import InputError, VeilmulError
from veilmul_common.protocol.params import MAX_FEATURES, VISIBLE_VALUE_BYTES
from veilmul_common.sizes import size_text

MODELS_SERVICE = "veilmul.v1.Models"
MANIFEST_KEY = "manifest"
MANIFEST_VERSION = 1

DTYPES: dict[int, str] = {
    pb.DTYPE_FLOAT32: "float32",
    pb.DTYPE_FLOAT64: "float64",
    pb.DTYPE_INT64: "int64",
    pb.DTYPE_INT32: "int32",
    pb.DTYPE_BOOL: "bool",
}

_PIECE_BYTES = 2 << 20
_LISTING_BYTES = 512  # to list the pieces of that many bytes
_MOST_MANIFEST_BYTES = 8 << 20
_MOST_PARTS = 20_000
_MOST_DIMENSIONS = 8
_MOST_WEIGHTS = 1 << 40


class UnsafeModelError(VeilmulError):
    """The error for a model that asks for something that is not allowed. It is not run."""


class Piece(NamedTuple):
    """A run of a blob's bytes: one leaf of the tree. A matrix is cut between rows."""

    key: str
    start: int
    stop: int


class MatrixShape(NamedTuple):
    """The sizes of one of a hosted model's matrices."""

    outputs: int
    inputs: int
    groups: int
    is_kernel: bool

    @classmethod
    def of(cls, matrix: pb.Manifest.Matrix) -> "MatrixShape":
        first = matrix.weights[0]
        outputs = sum(weight.shape[weight.flipped] for weight in matrix.weights)
        inputs = math.prod(first.shape) // first.shape[first.flipped]
        return cls(outputs, inputs, matrix.groups, len(first.shape) > 2)


def require_model_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name, re.A):
        raise InputError(f"a model's name has letters, digits, '.', '_' and '-'; got {name!r}")


def blobs(manifest: pb.Manifest) -> dict[str, list[Piece]]:
    return {name: list(_cut(name, size, row)) for name, size, row in _blob_sizes(manifest)}


def read_manifest(data: bytes, memory: int) -> pb.Manifest:
    """Parse a manifest, and refuse one whose sizes make no sense or exceed `memory`."""
    require(len(data) <= _MOST_MANIFEST_BYTES, "its manifest is too large")
    try:
        manifest = pb.Manifest.FromString(data)
    except DecodeError:
        raise UnsafeModelError("the model is refused: its manifest is malformed") from None
    require(
        manifest.version == MANIFEST_VERSION, f"it has format {manifest.version}; upgrade Veilmul"
    )
    parts = len(manifest.tensors) + len(manifest.matrices) + len(manifest.assets)
    require(parts <= _MOST_PARTS, "it has too many parts")
    for tensor in manifest.tensors:
        require(is_sane_tensor(tensor.dtype, tensor.shape), "a tensor has a bad type or shape")
    shapes = [_checked_shape(matrix) for matrix in manifest.matrices]
    require(sum(s.outputs * s.inputs for s in shapes) <= _MOST_WEIGHTS, "it has too many weights")
    kept = sum(size for name, size, _ in _blob_sizes(manifest) if not name.startswith("matrix"))
    kept += sum(5 * 8 * (s.outputs + s.inputs * s.groups) for s in shapes)  # check vectors
    kept += sum(size // _PIECE_BYTES for _, size, _ in _blob_sizes(manifest)) * _LISTING_BYTES
    require(kept <= memory, f"the client would keep {size_text(kept)} of it, more than memory=")
    return manifest


def is_sane_tensor(dtype: int, shape: Sequence[int]) -> bool:
    if dtype not in DTYPES or len(shape) > _MOST_DIMENSIONS:
        return False
    # NumPy refuses a huge shape even if one of its sizes is 0.
    return max(shape, default=0) < 2**31 and math.prod(filter(None, shape)) < 2**59


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsafeModelError(f"the model is refused: {reason}")


def _checked_shape(matrix: pb.Manifest.Matrix) -> MatrixShape:
    require(matrix.weights, "a matrix has no weights")
    for weight in matrix.weights:
        is_plain = len(weight.shape) == 2 and matrix.groups == 1
        is_kernel = len(weight.shape) in (3, 4) and len(matrix.weights) == 1 and not weight.flipped
        require(
            (is_plain or is_kernel) and min(weight.shape) and weight.names, "a weight is misshapen"
        )
    shape = MatrixShape.of(matrix)
    widths = {math.prod(w.shape) // w.shape[w.flipped] for w in matrix.weights}
    require(
        len(widths) == 1 and shape.groups and not shape.outputs % shape.groups, "a matrix is ragged"
    )
    require(max(shape.outputs, shape.inputs) <= MAX_FEATURES, "a weight is oversized")
    return shape


def _blob_sizes(manifest: pb.Manifest) -> Iterator[tuple[str, int, int]]:
    """Each blob's name, its size and the size of a row that must not be cut."""
    for index, tensor in enumerate(manifest.tensors):
        yield (
            f"tensor.{index}",
            math.prod(tensor.shape) * np.dtype(DTYPES[tensor.dtype]).itemsize,
            1,
        )
    for index, asset in enumerate(manifest.assets):
        yield f"asset.{index}", asset.size, 1
    for index, (outputs, inputs, _, _) in enumerate(map(MatrixShape.of, manifest.matrices)):
        yield f"scales.{index}", 8 * (outputs + inputs), 1
        row = VISIBLE_VALUE_BYTES * inputs
        yield f"matrix.{index}", outputs * row, row


def _cut(name: str, size: int, row: int) -> Iterator[Piece]:
    step = max(1, _PIECE_BYTES // row) * row
    for number, start in enumerate(range(0, size, step)):
        yield Piece(f"{name}/{number}", start, min(start + step, size))


def matrix_id(root: bytes, index: int) -> bytes:
    """What a product request calls one of a model's matrices. An upload's id is shorter."""
    return root + index.to_bytes(4, "little")
