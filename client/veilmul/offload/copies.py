"""Copying a module with other weights, and calling a module on an example."""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from veilmul.offload.ops import stand_in
from veilmul.offload.weight import WeightView
from veilmul_common.models.sites import Site, replace_weight

_Module = TypeVar("_Module", bound=nn.Module)


def copy_with(module: _Module, views: dict[Site, WeightView]) -> _Module:
    """A deep copy in which those sites are remote weights. Their values are never copied."""
    stand_ins = {
        site: stand_in(view, site.weight.shape, site.weight.dtype, site.weight.device)
        for site, view in views.items()
    }
    # A weight that an embedding shares is copied for it, and replaced only where it multiplies.
    replaced = {name for site in views for name in site.names}
    named = module.named_parameters(remove_duplicate=False)
    kept = {id(weight) for name, weight in named if name not in replaced}
    memo = {id(site.weight): site.weight for site in views if id(site.weight) not in kept}
    twin = copy.deepcopy(module, memo)
    for site, weight in stand_ins.items():
        for name in site.names:
            replace_weight(twin, name, weight)
    for layer in twin.modules():
        if views and isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False  # only torch's fused path can take one
    return twin


def sharing_copy(module: _Module) -> _Module:
    """A copy with its own structure and buffers, but the original's parameters."""
    return copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})


def run_example(module: nn.Module, example: Any) -> Any:
    """With no gradients, and no trace left in the random generator."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        if isinstance(example, Mapping):
            return module(**example)
        is_arguments = type(example) in (tuple, list)
        return module(*example) if is_arguments else module(example)
