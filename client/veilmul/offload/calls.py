"""One remote product on a tensor, whatever values it holds."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from veilmul.core.remote import RemoteMatrix
from veilmul.support import arrays
from veilmul.support.tensors import to_numpy
from veilmul_common.errors import InputError
from veilmul_common.models.faults import note_fault

rehearsal: ContextVar[dict[RemoteMatrix, list[int]] | None] = ContextVar("rehearsal", default=None)
"""While set, products only note their row counts here, and give zeros."""

around_each: ContextVar[Callable[[], contextlib.AbstractContextManager[object]]] = ContextVar(
    "around_each", default=contextlib.nullcontext
)
"""Gives a context that every product runs in, so that a benchmark can time them."""


@contextlib.contextmanager
def rehearsing() -> Iterator[dict[RemoteMatrix, list[int]]]:
    counts: dict[RemoteMatrix, list[int]] = {}
    token = rehearsal.set(counts)
    try:
        yield counts
    finally:
        rehearsal.reset(token)


def multiply(remote: RemoteMatrix, x: Tensor, name: str) -> Tensor:
    """The products of the rows of `x`, of its type.

    A row that is not finite goes as zeros and comes back as NaN, much as it would locally. Stopping
    here instead would tell the server where the data went wrong.
    """
    with around_each.get()():
        return _multiply(remote, x, name)


def _multiply(remote: RemoteMatrix, x: Tensor, name: str) -> Tensor:
    if not x.is_floating_point():
        raise InputError(f"{name!r} expects floats, got {x.dtype}")
    values = to_numpy(x, "x")
    rows = arrays.Rows(values)
    out = remote.blank_result(rows, arrays.working_type(values.dtype))
    bad = None
    if (counts := rehearsal.get()) is not None:
        counts.setdefault(remote, []).append(rows.count)
        out.fill(0)
    else:
        if rows.first_unusable():
            bad = np.asarray(arrays.unusable(values).any(axis=-1))
            rows = arrays.Rows(np.where(bad[..., None], values.dtype.type(0), values))
            note_fault(f"the input of {name!r} is not finite")
        remote.multiply(rows, out)
    out = out.reshape(*rows.leading, remote.scheme.shape.outputs)
    if bad is not None:
        out[bad] = np.nan
    return torch.from_numpy(out).to(x.device, x.dtype)
