"""Exporting LSTMs and GRUs at any length.

torch.export unrolls them to find their shapes, which fixes the length. Here they become opaque ops
whose shapes are simply stated.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from veilmul_common.models.arguments import RECURRENT_SCHEMAS
from veilmul_common.models.recurrent import blank_results

for _name, _schema in RECURRENT_SCHEMAS.items():
    torch.library.define(f"veilmul::{_name}", _schema)
    torch.library.register_fake(f"veilmul::{_name}", blank_results)


class KeepRecurrence(TorchFunctionMode):
    """A mode in which an LSTM or GRU is exported as one op."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.lstm, torch.gru) and isinstance(args[3], bool):  # not a packed batch
            return getattr(torch.ops.veilmul, func.__name__)(*args[:5], *args[7:])
        return func(*args, **(kwargs or {}))
