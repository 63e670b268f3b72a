"""A plugin that scores an account from its monthly history."""

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from veilmul_server.plugins import TorchModel


class CreditScore(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.history = nn.GRU(12, 64, batch_first=True)
        self.head = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))

    def forward(self, months: Tensor) -> Tensor:
        return self.head(self.history(months)[0][:, -1]).sigmoid()


def build(source: str) -> TorchModel:
    module = CreditScore()
    module.load_state_dict(load_file(source))
    return TorchModel(
        module,
        example={"months": torch.randn(2, 6, 12)},
        dynamic={"months": {0: "accounts", 1: "months"}},
    )
