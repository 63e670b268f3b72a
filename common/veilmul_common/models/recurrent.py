"""LSTM and GRU in terms of F.linear, since torch's fused kernels never call it.

Each layer's input projection, for all steps, is one product.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State, Tensor | None], State]


def lstm(*args: Any) -> tuple[Tensor, ...]:
    return _run(_lstm_cell, *args)


def gru(*args: Any) -> tuple[Tensor, ...]:
    return _run(_gru_cell, *args)


def blank_results(
    x: Tensor, state: Any, weights: Any, biased: bool, layers: int, both: bool, first: bool
) -> tuple[Tensor, ...]:
    """Of the right shapes, with no loop over the steps."""
    states = [state] if isinstance(state, Tensor) else state
    y = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + both))
    return y, *map(torch.empty_like, states)


def _lstm_cell(of_input: Tensor, of_hidden: Tensor, state: State, project: Tensor | None) -> State:
    admit, forget, candidate, emit = (of_input + of_hidden).chunk(4, dim=1)
    memory = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    hidden = emit.sigmoid() * memory.tanh()
    return hidden if project is None else F.linear(hidden, project), memory


def _gru_cell(of_input: Tensor, of_hidden: Tensor, state: State, _: Tensor | None) -> State:
    size = 2 * state[0].shape[1]
    reset, keep = (of_input[:, :size] + of_hidden[:, :size]).sigmoid().chunk(2, dim=1)
    candidate = (of_input[:, size:] + reset * of_hidden[:, size:]).tanh()
    return (candidate + keep * (state[0] - candidate),)


def _run(cell: Cell, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Torch passes a packed batch with its sizes, and a padded one with `batch_first`."""
    if not isinstance(args[2], bool):
        return _run_packed(cell, x, args[0].tolist(), *args[1:])
    *shared, batch_first = args
    steps = x.transpose(0, 1) if batch_first else x
    y, *final = _run_packed(cell, steps.flatten(0, 1), [steps.shape[1]] * len(steps), *shared)
    y = y.unflatten(0, steps.shape[:2])
    return y.transpose(0, 1) if batch_first else y, *final


def _run_packed(
    cell: Cell,
    x: Tensor,
    batch_sizes: list[int],
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    initial = (initial,) if isinstance(initial, Tensor) else initial
    directions = 1 + bidirectional
    each = len(weights) // (layers * directions)
    finals = []
    for layer in range(layers):
        if layer:
            x = F.dropout(x, dropout, training)
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            w_input, w_hidden, *rest = weights[index * each : (index + 1) * each]
            b_input, b_hidden = rest[:2] if has_biases else (None, None)
            project = rest[-1] if each % 2 else None
            steps = list(F.linear(x, w_input, b_input).split(batch_sizes))
            state = tuple(part[index] for part in initial)
            order = range(len(steps))
            for t in reversed(order) if index % directions else order:
                # Sequences are sorted by length, so those at work are always the first.
                active = tuple(part[: batch_sizes[t]] for part in state)
                active = cell(steps[t], F.linear(active[0], w_hidden, b_hidden), active, project)
                steps[t] = active[0]
                state = tuple(
                    torch.cat((new, old[len(new) :]))
                    for new, old in zip(active, state, strict=True)
                )
            outputs.append(torch.cat(steps))
            finals.append(state)
        x = torch.cat(outputs, dim=1)
    return x, *(torch.stack(parts) for parts in zip(*finals, strict=True))
