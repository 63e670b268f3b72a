"""Saving and loading an offloaded module's state as if all its weights were here."""

from typing import Any

import torch
from torch import Tensor, nn

from veilmul.offload.sources import Source
from veilmul.offload.weight import RemoteWeight, handles


def keep_checkpoints_whole(module: Any, sources: dict[str, Source]) -> None:
    def after_saving(_: nn.Module, state: dict[str, Tensor], prefix: str, __: object) -> None:
        for name, source in sources.items():
            if isinstance(weight := state.get(prefix + name), RemoteWeight):
                state[prefix + name] = source.weight().to(weight.device, weight.dtype)

    def before_loading(own: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        # A weight that is the one on the server needs no loading. Any other is refused by name.
        for name, source in sources.items():
            saved = state.get(prefix + name)
            if saved is not None and torch.equal(saved, source.weight().to(saved)):
                state[prefix + name] = own.get_parameter(name)

    module.register_state_dict_post_hook(after_saving)
    module.register_load_state_dict_pre_hook(before_loading)


@handles(Tensor.copy_)
def _copy_onto_itself(target: Tensor, source: Tensor, *_: object, **__: object) -> Any:
    return target if target is source else NotImplemented
