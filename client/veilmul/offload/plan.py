"""What `offload` would do, and what a call would then cost."""

import dataclasses
from dataclasses import dataclass

from torch import nn

from veilmul.offload import dropping
from veilmul.offload.convert import require_module
from veilmul.offload.costs import Costs, measure_costs
from veilmul.offload.options import Options
from veilmul.offload.placement import Unit, place
from veilmul.offload.tracing import Trace, trace
from veilmul.secret.product import rows_to_send
from veilmul.session import Session
from veilmul_common.errors import InputError
from veilmul_common.sizes import size_text


@dataclass(frozen=True)
class LayerPlan:
    """Round trips, bytes and times are for one call of the model on the example."""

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
    costs = measure_costs(session)
    return Plan(
        [_layer(unit, timed, costs, session.level) for unit in units], timed.seconds, change
    )


def _layer(unit: Unit, timed: Trace, costs: Costs, level: int) -> LayerPlan:
    local = sum(use.seconds for site in unit.sites for use in timed.uses[site])
    plan = LayerPlan(unit.name, (unit.outputs, unit.inputs), False, unit.reason, local, local)
    if unit.scheme is None:
        return plan
    uses, weights = timed.uses[unit.sites[0]], unit.outputs * unit.inputs
    seconds, wire, memory = 0.0, 0, unit.memory
    for use in uses:
        scheme, rows = unit.scheme, rows_to_send(level, use.rows)
        if use.geometry:
            scheme = dataclasses.replace(
                scheme, outputs=use.geometry.outputs, inputs=use.geometry.inputs
            )
        seconds += costs.remote(scheme, rows, weights, scheme.outputs // unit.outputs)
        wire += rows * (3 if scheme.high else 1) * sum(scheme.row_bytes)
        memory = max(memory, scheme.fixed_bytes)
    if unit.scheme.pads == "precomputed":
        memory += 4 * weights * (1 + unit.scheme.high)
    return dataclasses.replace(
        plan,
        remote=True,
        predicted_seconds=seconds,
        pads=unit.scheme.pads,
        hidden=unit.scheme.hidden,
        round_trips=len(uses),
        wire_bytes=wire,
        memory_bytes=memory,
    )
