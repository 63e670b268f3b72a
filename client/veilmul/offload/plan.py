"""What `offload` would do, and what a call would then cost."""

import dataclasses
from dataclasses import dataclass

from torch import nn

from veilmul.core.costs import Costs, Speeds
from veilmul.core.session import Session
from veilmul.offload import dropping
from veilmul.offload.batches import batch_of
from veilmul.offload.convert import require_module
from veilmul.offload.options import Options
from veilmul.offload.placement import Unit, place
from veilmul.offload.speeds import measure_speeds
from veilmul.offload.tracing import Trace, trace
from veilmul_common.errors import InputError
from veilmul_common.protocol.shapes import rows_to_send
from veilmul_common.sizes import size_text


@dataclass(frozen=True)
class LayerPlan:
    """One layer's part of a `Plan`. Its costs are for one call of the model on the example."""

    name: str
    shape: tuple[int, int]
    remote: bool
    reason: str
    local_seconds: float
    predicted_seconds: float
    pads: str = "-"
    hidden: bool = False
    round_trips: int = 0
    wire_bytes: int = 0
    memory_bytes: int = 0
    """The client's, for hints and the least pads, or for the weights that precomputed pads need."""


@dataclass(frozen=True, repr=False)
class Plan:
    """Where `offload` would run each layer, and what a call would then cost."""

    layers: list[LayerPlan]
    local_seconds: float
    output_change: float | None = None
    """How far `drop` moves the outputs, relative to their size."""

    @property
    def round_trips(self) -> int:
        return sum(layer.round_trips for layer in self.layers)

    @property
    def wire_bytes(self) -> int:
        return sum(layer.wire_bytes for layer in self.layers)

    @property
    def memory_bytes(self) -> int:
        return sum(layer.memory_bytes for layer in self.layers)

    @property
    def predicted_seconds(self) -> float:
        return self.local_seconds + sum(x.predicted_seconds - x.local_seconds for x in self.layers)

    def __repr__(self) -> str:
        remote = sum(layer.remote for layer in self.layers)
        return (
            f"{remote} of {len(self.layers)} layers on the server: "
            f"{self.round_trips} round trip(s), "
            f"{size_text(self.wire_bytes)} a call, {size_text(self.memory_bytes)} of memory. "
            f"Predicted {self.predicted_seconds * 1e3:,.1f} ms, "
            f"against {self.local_seconds * 1e3:,.1f} ms locally."
        )

    def __str__(self) -> str:
        rows = [("layer", "shape", "runs on", "pads", "bytes", "memory", "why")]
        for x in self.layers:
            place = ("server, hidden" if x.hidden else "server") if x.remote else "client"
            sizes = [size_text(n) if x.remote else "-" for n in (x.wire_bytes, x.memory_bytes)]
            rows.append(
                (x.name, "{}×{}".format(*x.shape), place, x.pads, sizes[0], sizes[1], x.reason)
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        change = (
            [] if self.output_change is None else [dropping.describe_change(self.output_change)]
        )
        return "\n".join([*lines, repr(self), *change])


def make_plan(session: Session, module: nn.Module, example: object, options: Options) -> Plan:
    session.refuse_if_closed()
    require_module(module)
    if example is None:
        raise InputError("a plan needs an example input")
    module, change = dropping.without(module, options.drop, example)
    units = place(session, module, example, options).units
    # A second run, for times that are free of first-use costs.
    timed = trace(module, [site for unit in units for site in unit.sites], example)
    speeds = measure_speeds(session)
    return Plan(
        [_layer(unit, timed, speeds, session.level, batch_of(example)) for unit in units],
        timed.seconds,
        change,
    )


def _layer(unit: Unit, timed: Trace, speeds: Speeds, level: int, batch: int) -> LayerPlan:
    local = sum(use.seconds for site in unit.sites for use in timed.uses[site])
    plan = LayerPlan(unit.name, (unit.outputs, unit.inputs), False, unit.reason, local, local)
    if unit.scheme is None:
        return plan
    uses = timed.uses[unit.sites[0]]
    seconds, wire, memory = 0.0, 0, unit.memory
    for use in uses:
        costs = Costs(unit.scheme.at(use.geometry) if use.geometry else unit.scheme)
        rows = rows_to_send(level, use.rows, batch)
        seconds += costs.call_seconds(rows, speeds)
        wire += costs.call_bytes(rows)
        memory = max(memory, costs.own_memory)
    return dataclasses.replace(
        plan,
        remote=True,
        predicted_seconds=seconds,
        pads=unit.scheme.pads.name,
        hidden=unit.scheme.shape.hidden,
        round_trips=len(uses),
        wire_bytes=wire,
        memory_bytes=memory + Costs(unit.scheme).kept_memory,
    )
