"""One remote product on a tensor, whatever values it holds."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from veilmul import arrays
from veilmul.remote import Remote
from veilmul.tensors import to_numpy
from veilmul_common.errors import InputError
from veilmul_common.models.faults import note_fault

rehearsal: ContextVar[dict[Remote, list[int]] | None] = ContextVar("rehearsal", default=None)
"""While set, products only note their row counts here, and give zeros."""


@contextlib.contextmanager
def rehearsing() -> Iterator[dict[Remote, list[int]]]:
    counts: dict[Remote, list[int]] = {}
    token = rehearsal.set(counts)
    try:
        yield counts
    finally:
        rehearsal.reset(token)


def multiply(remote: Remote, x: Tensor, name: str) -> Tensor:
    """The products of the rows of `x`, of its type.

    A row that is not finite goes as zeros and comes back as NaN, much as it would locally. Stopping
    here instead would tell the server where the data went wrong.
    """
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
    out = out.reshape(*rows.leading, remote.scheme.outputs)
    if bad is not None:
        out[bad] = np.nan
    return torch.from_numpy(out).to(x.device, x.dtype)
