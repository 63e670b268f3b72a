"""Torch tensors as arguments of a matrix. Imported only when a caller passes one."""

from typing import Any, NoReturn

import torch

from veilmul_common.arrays import Array
from veilmul_common.errors import InputError


def to_numpy(tensor: torch.Tensor, name: str) -> Array:
    try:
        if tensor.is_floating_point() and tensor.element_size() < 4:
            tensor = tensor.float()  # NumPy has no bfloat16
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{name} must be a dense tensor that holds values: {error}") from None


def like_tensor(result: Array, x: torch.Tensor) -> torch.Tensor:
    """`result` on the device of `x`, and of its type if that is a float."""
    y = torch.from_numpy(result).to(x.device, x.dtype if x.is_floating_point() else None)
    if x.requires_grad and torch.is_grad_enabled():
        y = _NoGradient.apply(x, y)  # type: ignore[no-untyped-call]
    return y


class _NoGradient(torch.autograd.Function):
    """A result that was merely detached would make a model train wrongly, with no sign of it."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return y.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        raise InputError("gradients do not flow through matrix(x); use client.offload(module)")
