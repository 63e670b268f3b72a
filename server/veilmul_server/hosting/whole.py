"""Running a whole model on the server, for callers at levels 0 and 1 who accept it unchecked."""

import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from veilmul_common import models_pb2 as pb
from veilmul_common.errors import VeilmulError
from veilmul_common.models.assembly import (
    assemble,
    read_tensor,
    read_tensors,
    tensor_message,
    weight_rows,
)
from veilmul_common.protocol import words
from veilmul_common.protocol.params import MAX_PAYLOAD_BYTES, VISIBLE_VALUE_BYTES
from veilmul_common.sizes import size_text
from veilmul_server.engine import OUT_OF_MEMORY
from veilmul_server.errors import OverQuota, Refusal
from veilmul_server.hosting.bundle import Bundle
from veilmul_server.storage.store import Store

_WORKING_BYTES = 4 << 30
_IDLE_SECONDS = 60
_MOST_TOKENS = 16_384
_LANGUAGE_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}


class _Copy(NamedTuple):
    root: bytes
    module: nn.Module
    used: float


class WholeModels:
    """A runner of unchecked models. It keeps a float copy of the last one while in use."""

    def __init__(self, store: Store, device: str) -> None:
        self._store, self._device = store, device
        self._copy: _Copy | None = None

    def run(self, bundle: Bundle, request: pb.RunRequest) -> bytes:
        """In a turn on the device, so one at a time."""
        inputs = {each.name: read_tensor(each).to(self._device) for each in request.inputs}
        try:
            return _run(bundle, self._module(bundle), inputs)
        except OUT_OF_MEMORY:
            self._drop_copy()
            raise

    def tidy(self, hosted: Collection[Bundle]) -> None:
        if copy := self._copy:
            is_idle = time.monotonic() - copy.used > _IDLE_SECONDS
            if is_idle or all(bundle.root != copy.root for bundle in hosted):
                self._drop_copy()

    def _drop_copy(self) -> None:
        self._copy = None
        self._store.device.set_aside(0)

    def _module(self, bundle: Bundle) -> nn.Module:
        size = sum(4 * shape.outputs * shape.inputs for shape in bundle.shapes)
        size += sum(blob.size for name, blob in bundle.blobs.items() if name.startswith("tensor"))
        budget = self._store.budgets.device
        if size > budget:
            raise OverQuota(
                f"the whole model takes {size_text(size)}, which does not fit the server's device "
                f"memory of {size_text(budget)}"
            )
        copy, self._copy = self._copy, None
        module = copy.module if copy and copy.root == bundle.root else None
        del copy  # before the next one is made
        self._store.device.set_aside(size)
        try:
            module = _float_module(bundle, self._device) if module is None else module
        except BaseException:
            self._drop_copy()
            raise
        self._copy = _Copy(bundle.root, module, time.monotonic())
        return module


def _run(bundle: Bundle, module: nn.Module, inputs: dict[str, Tensor]) -> bytes:
    try:
        if bundle.manifest.HasField("language_model"):
            _require_modest(module, inputs)
        with torch.no_grad():
            outputs = module(**inputs)
    except torch.OutOfMemoryError:
        raise
    except (VeilmulError, RuntimeError, ValueError, TypeError, IndexError) as error:
        raise Refusal(f"the model cannot run on this input: {error}") from None
    if not isinstance(outputs, Mapping):
        outputs = dict(enumerate(outputs if isinstance(outputs, tuple) else [outputs]))
    named = {str(name): value for name, value in outputs.items() if isinstance(value, Tensor)}
    if sum(value.nbytes for value in named.values()) > MAX_PAYLOAD_BYTES:
        raise Refusal("the outputs are too large for one reply; send a smaller batch")
    return pb.RunReply(
        outputs=[tensor_message(*item) for item in named.items()]
    ).SerializeToString()


def _require_modest(module: nn.Module, inputs: dict[str, Tensor]) -> None:
    if "input_ids" not in inputs or inputs.keys() - _LANGUAGE_INPUTS:
        raise Refusal(f"the model takes input_ids, and of all only {sorted(_LANGUAGE_INPUTS)}")
    widest = max(layer.weight.shape[0] for layer in module.modules() if hasattr(layer, "weight"))  # type: ignore[index]
    most = min(_MOST_TOKENS, _WORKING_BYTES // (4 * int(widest)))
    if max(x.numel() for x in inputs.values()) > most:
        raise Refusal(f"one call takes at most {most:,} tokens")


def _float_module(bundle: Bundle, device: str) -> nn.Module:
    """With float weights made from the bundle's integers."""
    weights: dict[str, Tensor] = {}
    for index, (matrix, shape) in enumerate(
        zip(bundle.manifest.matrices, bundle.shapes, strict=True)
    ):
        units, factors = np.split(bundle.blobs[f"scales.{index}"].view(np.float64), [shape.outputs])
        integers = words.unpack_signed(
            bundle.blobs[f"matrix.{index}"], VISIBLE_VALUE_BYTES, len(units)
        )
        values = torch.from_numpy(integers * units[:, None] * factors).float()
        for weight, rows in weight_rows(matrix):
            part = values[rows.start : rows.stop]
            if shape.is_kernel:
                part = part.view(len(part), *weight.shape[2:], -1).movedim(-1, 1)
            part = (part.T if weight.flipped else part).contiguous().to(device)
            weights |= dict.fromkeys(weight.names, part)
    tensors = read_tensors(bundle.manifest, bundle.blobs.__getitem__)
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    return assemble(bundle.manifest, tensors, weights, _WORKING_BYTES)
