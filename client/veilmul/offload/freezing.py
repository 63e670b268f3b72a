"""Freezing the copy of a module that was taken to be for inference."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def freeze(module: nn.Module) -> None:
    """So that training it fails, rather than tunes only the part that stayed local."""
    module.requires_grad_(False)
    module.register_forward_hook(_watch_for_gradients)


def _watch_for_gradients(module: nn.Module, _: Any, outputs: Any) -> None:
    """If an input requires gradients, as under gradient checkpointing, backward() does not fail."""
    if not torch.is_grad_enabled():
        return
    tracked = [y for y in tree_leaves(outputs) if isinstance(y, Tensor) and y.grad_fn]
    if tracked and not any(weight.requires_grad for weight in module.parameters()):
        torch.autograd.graph.register_multi_grad_hook(tracked, _warn, mode="any")


def _warn(_: object) -> None:
    warnings.warn(
        "backward() trains none of this offloaded module: it was taken to be for inference, so "
        "its copy is frozen. Before offloading, call requires_grad_(False) on the parts that "
        "should not learn, or on all of it if you want only the gradients of its inputs.",
        stacklevel=1,
    )
