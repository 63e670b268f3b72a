"""Measuring the link and both machines with random probe matrices, to predict a layer's time."""

import timeit
import weakref
from collections.abc import Callable

import numpy as np
import torch

from veilmul.core.costs import Costs, Speeds
from veilmul.core.remote import RemoteMatrix
from veilmul.core.session import Session
from veilmul.core.upload import upload_matrix
from veilmul.secret.pads.catalog import PadChoice
from veilmul.support.arrays import Rows

_WIDE, _NARROW = 2048, 8

_measured: weakref.WeakKeyDictionary[Session, Speeds] = weakref.WeakKeyDictionary()


def best_time(work: Callable[[], object], before: Callable[[], object] = int) -> float:
    return min(timeit.repeat(work, before, number=1, repeat=4))


def remote_time(remote: RemoteMatrix, rows: int, *, pads_ready: bool) -> float:
    x = Rows(np.ones((rows, remote.scheme.shape.inputs), np.float32))
    out = np.empty((rows, remote.scheme.shape.outputs), np.float32)
    if pads_ready:
        return best_time(lambda: remote.multiply(x, out), lambda: remote.prepare(rows))
    # The mean, since only some calls make pads.
    return timeit.timeit(lambda: remote.multiply(x, out), number=8) / 8


def measure_speeds(session: Session) -> Speeds:
    """Measured once for each client."""
    if session not in _measured:
        _measured[session] = _measure(session)
    return _measured[session]


def _measure(session: Session) -> Speeds:
    w = torch.randn(_WIDE, _WIDE, generator=torch.Generator().manual_seed(0))

    def probe(matrix: torch.Tensor, pads: PadChoice) -> RemoteMatrix:
        values = matrix.contiguous().numpy()
        return upload_matrix(session, values, pads=pads, hide=False, high=False, watch_losses=False)

    def pad_time(remote: RemoteMatrix, rows: int) -> float:
        return timeit.timeit(lambda: remote.prepare(rows), number=1) / rows

    narrow, wide = probe(w[:_NARROW], "precomputed"), probe(w, "precomputed")
    small = probe(w[:32, :32], "lattice")
    try:
        small.prepare(1)  # loads the kernels
        lattice, precomputed = pad_time(small, 4096) / 64, pad_time(wide, 64) / w.numel()
        round_trip = remote_time(small, 1, pads_ready=True)
        wire = remote_time(narrow, 256, pads_ready=True) - round_trip
        one, many = (remote_time(wide, n, pads_ready=True) - round_trip for n in (1, 128))
    finally:
        for remote in (narrow, wide, small):
            remote.close()
    wire_byte = max(wire, 0) / Costs(narrow.scheme).call_bytes(256)
    computing = max(many - Costs(wide.scheme).call_bytes(128) * wire_byte, 0)
    return Speeds(
        round_trip=round_trip,
        wire_byte=wire_byte,
        stored_byte=max(one, 0) / (2 * w.numel()),
        limb_product=computing / (128 * w.numel() * Costs(wide.scheme).limb_products),
        fft_value=lattice,
        exact_multiplication=precomputed,
        local_weight=best_time(lambda: w[:1] @ w.T) / w.numel(),
        local_multiplication=best_time(lambda: w[:128] @ w.T) / (128 * w.numel()),
    )
