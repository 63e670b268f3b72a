"""Making a model's pads ahead of time, from a run that sends nothing."""

from torch import nn

from veilmul.offload import calls
from veilmul.offload.copies import run_example, sharing_copy


def prepare(model: nn.Module, example: object, times: int) -> None:
    with calls.rehearsing() as counts:
        # In training mode a run would leave its mark on batch statistics.
        run_example(sharing_copy(model) if model.training else model, example)
    for remote, rows in counts.items():
        remote.prepare_sent(times * sum(rows))
