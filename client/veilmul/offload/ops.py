"""The linear ops that a remote weight answers."""

import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from veilmul.offload.weight import RemoteWeight, WeightView, handles
from veilmul_common.errors import InputError
from veilmul_common.models import recurrent

handles(torch.lstm)(recurrent.lstm)
handles(torch.gru)(recurrent.gru)


def stand_in(
    view: WeightView, shape: tuple[int, ...], dtype: torch.dtype, device: Any
) -> RemoteWeight:
    """Made through this module, so that its handlers are sure to be registered."""
    return RemoteWeight(view, shape, dtype, device)


def _is_matrix(weight: Any, *, flipped: bool) -> bool:
    return isinstance(weight, RemoteWeight) and weight.dim() == 2 and weight.of.flipped == flipped


@handles(F.linear)
def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    if not _is_matrix(weight, flipped=False) or isinstance(input, RemoteWeight):
        return NotImplemented
    if not input.dim() or input.shape[-1] != weight.shape[1]:
        raise InputError(
            f"{weight.of.name!r} expects inputs of shape (..., {weight.shape[1]}), "
            f"got {tuple(input.shape)}"
        )
    return weight.of.layer.linear(input, weight.of.rows, bias)


@handles(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
def _matmul(input: Tensor, other: Any) -> Any:
    return _linear(input, other.T) if _is_matrix(other, flipped=True) else NotImplemented


@handles(torch.addmm, Tensor.addmm)
def _addmm(input: Tensor, mat1: Tensor, mat2: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    if not _is_matrix(mat2, flipped=True) or (beta, alpha) != (1, 1):
        return NotImplemented
    return _linear(mat1, mat2.T, input)


@handles(F.conv1d, F.conv2d)
def _convolve(
    input: Tensor,
    weight: Any,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not isinstance(weight, RemoteWeight) or weight.dim() < 3:
        return NotImplemented
    dimensions = weight.dim() - 2
    channels = weight.shape[1] * groups
    if input.dim() - dimensions not in (1, 2) or input.shape[-dimensions - 1] != channels:
        raise InputError(
            f"{weight.of.name!r} expects {channels} channels of {dimensions} dimension(s), "
            f"got shape {tuple(input.shape)}"
        )

    def pair(value: Any, neutral: int) -> tuple[int, int]:
        given = [value] if isinstance(value, int) else list(value)
        return (neutral, given[0]) if dimensions == 1 else (given[0], given[-1])

    x = input.reshape(
        input.shape[: -dimensions - 1].numel(), channels, *pair(input.shape[-dimensions:], 1)
    )
    dilation = pair(dilation, 1)
    if padding == "same":
        down, across = (
            d * (k - 1) for d, k in zip(dilation, pair(weight.shape[2:], 1), strict=True)
        )
        x, padding = F.pad(x, (0, across % 2, 0, down % 2)), (down // 2, across // 2)
    else:
        padding = pair(0 if padding == "valid" else padding, 0)
    y = weight.of.layer.convolve(x, pair(stride, 1), padding, dilation, groups)
    if bias is not None:
        y = y.add_(bias[:, None, None])
    return y.reshape(*input.shape[: -dimensions - 1], len(weight), *y.shape[-dimensions:])


@handles(F.multi_head_attention_forward)
def _attend(*args: Any, **kwargs: Any) -> Any:
    """Run torch's own Python body, op by op, so that its projections reach the handlers above."""
    attend: Any = F.multi_head_attention_forward
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(attend, (RemoteWeight,), args, kwargs)
    # torch 2.11 has no public way to skip the dispatch, so a copy of the function is told of none.
    names = {**attend.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(attend.__code__, names, None, attend.__defaults__)(*args, **kwargs)
