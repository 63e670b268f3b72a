"""Measuring the link and both machines with random probe matrices, to predict a layer's time."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from veilmul.arrays import Rows
from veilmul.remote import Remote
from veilmul.scheme import PadChoice, Scheme
from veilmul.session import Session
from veilmul.upload import upload_matrix

_WIDE, _NARROW = 2048, 8
_LIMB_PRODUCTS = {5: 9, 6: 15, 8: 36}  # by the bytes of a reply's word


@dataclass(frozen=True)
class Costs:
    """All in seconds."""

    round_trip: float
    wire_byte: float  # with masking and checking
    stored_byte: float  # for the server to read the matrix once
    limb_product: float
    lattice_value: float
    precomputed_weight: float
    local_weight: float  # for the client to read a float32 matrix once
    local_product: float

    def remote(self, scheme: Scheme, rows: int, weights: int, positions: int = 1) -> float:
        """One call, pads included. A convolution uses its weights at many `positions`."""
        products, params = rows * (3 if scheme.high else 1), scheme.params
        stored = weights * scheme.row_bytes[1] / (scheme.outputs * params.reply_bytes)
        server = max(
            stored * (8 if scheme.hidden else 2) * self.stored_byte * (1 + scheme.high),
            stored * positions * products * _LIMB_PRODUCTS[params.reply_bytes] * self.limb_product,
        )
        wire = sum(scheme.row_bytes) * self.wire_byte
        pads = {
            "lattice": (scheme.inputs + scheme.outputs) * self.lattice_value,
            "precomputed": weights * positions * self.precomputed_weight,
            "dealer": wire / 2,
        }
        return self.round_trip + server + products * (wire + pads.get(scheme.pads, 0))

    def local(self, rows: int, weights: int) -> float:
        return weights * max(self.local_weight, rows * self.local_product)


def best_time(work: Callable[[], object], before: Callable[[], object] = int) -> float:
    return min(timeit.repeat(work, before, number=1, repeat=4))


def remote_time(remote: Remote, rows: int, *, pads_ready: bool) -> float:
    x = Rows(np.ones((rows, remote.scheme.inputs), np.float32))
    out = np.empty((rows, remote.scheme.outputs), np.float32)
    if pads_ready:
        return best_time(lambda: remote.multiply(x, out), lambda: remote.prepare(rows))
    # The mean, since only some calls make pads.
    return timeit.timeit(lambda: remote.multiply(x, out), number=8) / 8


def measure_costs(session: Session) -> Costs:
    """Once for each client."""
    session.costs = session.costs or _measure(session)
    return session.costs


def _measure(session: Session) -> Costs:
    w = torch.randn(_WIDE, _WIDE, generator=torch.Generator().manual_seed(0))

    def probe(matrix: torch.Tensor, pads: PadChoice) -> Remote:
        values = matrix.contiguous().numpy()
        return upload_matrix(session, values, pads=pads, hide=False, high=False, watch_losses=False)

    def pad_time(remote: Remote, rows: int) -> float:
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
    wire_byte = max(wire, 0) / (256 * sum(narrow.scheme.row_bytes))
    computing = max(many - 128 * sum(wide.scheme.row_bytes) * wire_byte, 0)
    return Costs(
        round_trip=round_trip,
        wire_byte=wire_byte,
        stored_byte=max(one, 0) / (2 * w.numel()),
        limb_product=computing / (128 * w.numel() * _LIMB_PRODUCTS[5]),
        lattice_value=lattice,
        precomputed_weight=precomputed,
        local_weight=best_time(lambda: w[:1] @ w.T) / w.numel(),
        local_product=best_time(lambda: w[:128] @ w.T) / (128 * w.numel()),
    )
