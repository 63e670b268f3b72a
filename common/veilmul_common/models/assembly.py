"""From a manifest and its contents to a module, and tensors to and from messages."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from veilmul_common import models_pb2 as pb
from veilmul_common.arrays import Bytes
from veilmul_common.errors import InputError
from veilmul_common.models.budget import StackedMatrix
from veilmul_common.models.language import build_language_model
from veilmul_common.models.manifest import DTYPES, MatrixShape, is_sane_tensor, require
from veilmul_common.models.program import Program

_CODES = {getattr(torch, name): code for code, name in DTYPES.items()}


def assemble(
    manifest: pb.Manifest, tensors: dict[str, Tensor], weights: dict[str, Tensor], memory: int
) -> nn.Module:
    require(manifest.WhichOneof("code"), "it has no program")
    if manifest.HasField("program"):
        matrices = {
            name: StackedMatrix(index, MatrixShape.of(matrix).outputs)
            for index, matrix in enumerate(manifest.matrices)
            for weight in matrix.weights
            for name in weight.names
        }
        return Program(manifest.program, tensors, weights, matrices, memory)
    return build_language_model(manifest.language_model, tensors | weights)


def read_tensors(manifest: pb.Manifest, blob: Callable[[str], Bytes]) -> dict[str, Tensor]:
    """Views of the blobs."""
    tensors: dict[str, Tensor] = {}
    for index, tensor in enumerate(manifest.tensors):
        values = blob(f"tensor.{index}").view(DTYPES[tensor.dtype]).reshape(tuple(tensor.shape))
        tensors |= dict.fromkeys(tensor.names, torch.from_numpy(values))
    return tensors


def weight_rows(matrix: pb.Manifest.Matrix) -> Iterator[tuple[pb.Manifest.Weight, range]]:
    row = 0
    for weight in matrix.weights:
        yield weight, range(row, row + weight.shape[weight.flipped])
        row += weight.shape[weight.flipped]


def dtype_code(dtype: torch.dtype) -> pb.DType:
    if dtype not in _CODES:
        raise InputError(f"hosted models have no {dtype}; they have {', '.join(DTYPES.values())}")
    return _CODES[dtype]  # type: ignore[return-value]


def tensor_message(name: str, tensor: Tensor) -> pb.NamedTensor:
    dtype, values = dtype_code(tensor.dtype), tensor.numpy(force=True).tobytes()
    return pb.NamedTensor(name=name, dtype=dtype, shape=tensor.shape, values=values)


def read_tensor(message: pb.NamedTensor) -> Tensor:
    values, shape = message.values, tuple(message.shape)
    if is_sane_tensor(message.dtype, shape):
        dtype = np.dtype(DTYPES[message.dtype])
        if 0 < len(values) == math.prod(shape) * dtype.itemsize:
            return torch.from_numpy(np.frombuffer(values, dtype).reshape(shape).copy())
    raise DecodeError("not a tensor")
