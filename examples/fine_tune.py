"""Fine-tuning on private data: LoRA adapters and a head learn here, while the frozen layers, and
the gradients through them, run masked and checked on the server."""

import copy

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import veilmul


class Adapted(nn.Module):
    """A frozen layer with a low-rank correction that learns."""

    def __init__(self, inputs: int, outputs: int, rank: int = 8) -> None:
        super().__init__()
        self.frozen = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.gelu(self.frozen(x) + self.up(self.down(x)))


def train(model: nn.Module, images: Tensor, labels: Tensor, steps: int) -> list[float]:
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=5e-3)
    batches = torch.randint(len(images), (steps, 128), generator=torch.Generator().manual_seed(0))
    losses = []
    for batch in batches:
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        optimiser.step()
        losses.append(loss.item())
    return losses


def compare(client: veilmul.Client, steps: int) -> tuple[list[float], list[float]]:
    """The losses of a local run and of an offloaded one."""
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 4).float(), torch.tensor(digits.target)
    torch.manual_seed(0)
    model = nn.Sequential(
        Adapted(64, 256), Adapted(256, 256), Adapted(256, 256), nn.Linear(256, 10)
    )
    private = client.offload(model, placement="all")
    return train(copy.deepcopy(model), images, labels, steps), train(private, images, labels, steps)


def main() -> None:
    with veilmul.local() as client:
        local, private = compare(client, steps=60)
        print("step  local loss  offloaded loss")
        for step in (*range(0, 60, 10), 59):
            print(f"{step:4}  {local[step]:10.5f}  {private[step]:14.5f}")
        print(
            f"{client.stats.calls} remote calls, {client.stats.products_checked:,} products checked"
        )


if __name__ == "__main__":
    main()
