"""Errors that wait for a model's last call.

A hostile model could learn about its inputs from where the client stops. So bad values are
replaced, the model makes all its calls, and only then is the error raised.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from torch import Tensor

from veilmul_common.errors import InputError

_noted: ContextVar[list[str] | None] = ContextVar("faults", default=None)


@contextlib.contextmanager
def deferred_errors() -> Iterator[None]:
    noted: list[str] = []
    token = _noted.set(noted)
    try:
        yield
    finally:
        _noted.reset(token)
    if noted:
        raise InputError(noted[0])


def note_fault(description: str) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(description)


def clamped(indices: Tensor, size: int) -> Tensor:
    if indices.is_meta:
        return indices
    inside = indices.clamp(0, size - 1)
    if not inside.equal(indices):
        note_fault(f"an index or token id is outside 0 to {size - 1}")
    return inside
