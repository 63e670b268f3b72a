"""The batch size of the model call in progress, which level 3 rounds up once for all its layers."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_calls: ContextVar[tuple[int, ...]] = ContextVar("batches", default=())  # the innermost is last


def follow_batches(model: nn.Module) -> None:
    model.register_forward_pre_hook(_enter, with_kwargs=True, prepend=True)
    model.register_forward_hook(_leave, always_call=True)


def batch_of(arguments: object) -> int:
    """The first size of the first argument that has two dimensions or more, or else 0."""
    for value in tree_leaves(arguments, is_leaf=_is_table):
        if _is_table(value) or (isinstance(value, Tensor | np.ndarray) and value.ndim >= 2):
            return len(value)
    return 0


def current_batch(x: Tensor) -> int:
    """For a layer with the input `x`. A part of a model that is called by itself goes by `x`."""
    calls = _calls.get()
    return calls[-1] if calls else batch_of(x)


@contextlib.contextmanager
def within_batch(batch: int) -> Iterator[None]:
    """For a backward pass, which runs after its model's call has returned."""
    token = _calls.set((batch,))
    try:
        yield
    finally:
        _calls.reset(token)


def _is_table(value: Any) -> bool:
    """Rows as nested lists, which a hosted program takes in place of a tensor."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], list)


def _enter(_: nn.Module, args: object, kwargs: object) -> None:
    _calls.set((*_calls.get(), batch_of((args, kwargs))))


def _leave(*_: object) -> None:
    _calls.set(_calls.get()[:-1])
