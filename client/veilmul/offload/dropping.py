"""Removing activations, so that the layers around them merge. This makes a different model."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from veilmul.offload.copies import run_example, sharing_copy
from veilmul.offload.placement import matching_modules
from veilmul_common.errors import InputError

_Module = TypeVar("_Module", bound=nn.Module)


def without(
    module: _Module, patterns: Sequence[str], example: object
) -> tuple[_Module, float | None]:
    """The module without those activations, and how far that moves its outputs, relatively."""
    if not patterns:
        return module, None
    if example is None:
        raise InputError("drop= changes the model, so it needs an example to measure the change on")
    linear = sharing_copy(module)
    for name in matching_modules(module, patterns, "drop"):
        if not name or any(weight.dim() > 1 for weight in module.get_submodule(name).parameters()):
            raise InputError(f"drop= takes activations, and {name!r} has weights")
        linear.set_submodule(name, nn.Identity())
    before, after = (_outputs(sharing_copy(each), example) for each in (module, linear))
    return linear, float((after - before).norm() / before.norm())


def describe_change(change: float) -> str:
    return f"dropping activations moves the outputs on the example by {change:.1%} of their size"


def _outputs(module: nn.Module, example: object) -> Tensor:
    leaves = tree_leaves(run_example(module, example))
    floats = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if not floats:
        raise InputError("drop= needs a model that returns float tensors, to measure the change")
    return torch.cat([leaf.flatten().double() for leaf in floats])
