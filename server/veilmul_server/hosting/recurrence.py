"""Exporting LSTMs and GRUs at any length.

torch.export unrolls them to find their shapes, which fixes the length. Here they become opaque ops
whose shapes are simply stated.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ARGUMENTS = "Tensor[] weights, bool biased, int layers, bool both, bool first"

torch.library.define(
    "veilmul::lstm", f"(Tensor x, Tensor[] state, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)"
)
torch.library.define("veilmul::gru", f"(Tensor x, Tensor state, {_ARGUMENTS}) -> (Tensor, Tensor)")


def _shapes(
    x: Tensor, state: Any, weights: Any, biased: bool, layers: int, both: bool, first: bool
) -> Any:
    states = [state] if isinstance(state, Tensor) else state
    y = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + both))
    return y, *map(torch.empty_like, states)


torch.library.register_fake("veilmul::lstm", _shapes)
torch.library.register_fake("veilmul::gru", _shapes)


class KeepRecurrence(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.lstm, torch.gru) and isinstance(args[3], bool):  # not a packed batch
            return getattr(torch.ops.veilmul, func.__name__)(*args[:5], *args[7:])
        return func(*args, **(kwargs or {}))
