"""One remote product on a tensor, whatever values it holds."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from veilmul.core.remote import RemoteMatrix
from veilmul.offload.batches import current_batch
from veilmul.support import arrays
from veilmul.support.tensors import to_numpy
from veilmul_common.errors import InputError
from veilmul_common.models.faults import note_fault

rehearsal: ContextVar[dict[RemoteMatrix, list[int]] | None] = ContextVar("rehearsal", default=None)
"""While set, products only note here how many rows they would send, and give zeros."""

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

    A row that is not finite goes with ones in place of such values, and comes back as NaN, much as
    it would locally. Stopping, or any work that only such rows took, would show in the timing.
    """
    with around_each.get()():
        return _multiply(remote, x, name)


def _multiply(remote: RemoteMatrix, x: Tensor, name: str) -> Tensor:
    if not x.is_floating_point():
        raise InputError(f"{name!r} expects floats, got {x.dtype}")
    values, batch = to_numpy(x, "x"), current_batch(x)
    rows, row_factors = arrays.with_usable_values(values)
    out = remote.blank_result(rows, row_factors.dtype)
    if (counts := rehearsal.get()) is not None:
        counts.setdefault(remote, []).append(remote.sent_rows(rows.count, batch))
        out.fill(0)
    else:
        remote.multiply(rows, out, batch)
        out *= row_factors[:, None]
        if np.isnan(row_factors).any():
            note_fault(f"the input of {name!r} is not finite")
    y = torch.from_numpy(out.reshape(*x.shape[:-1], remote.scheme.shape.outputs))
    return y.to(x.device, x.dtype)
