"""Deciding which weights go to the server, which of them go as one, and why the rest stay."""

import fnmatch
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from veilmul.core.planner import SchemePlanner
from veilmul.core.scheme import Scheme
from veilmul.core.session import Session
from veilmul.offload import fastest
from veilmul.offload.options import Options
from veilmul.offload.sources import Source
from veilmul.offload.speeds import measure_speeds
from veilmul.offload.tracing import Trace, trace, unbroken
from veilmul_common.errors import InputError
from veilmul_common.models.sites import Site, find_sites, guess_chains, guess_stacks
from veilmul_common.protocol.params import MAX_FEATURES
from veilmul_common.protocol.shapes import ProductShape, rows_to_send

# Multiplications for each value on the wire, below which the protocol is plainly wasteful.
_LEAST_WORK = 32
_LEAST_HIDDEN_WORK = 128

QUICKER_HERE = "measured to be quicker here"


@dataclass(eq=False)
class Unit:
    """What goes as one upload: one weight, a stack that shares an input, or a merged chain."""

    sites: list[Site]
    merged: bool = False
    input_stays: bool = False  # it is known that nothing writes to the input between its parts
    scheme: Scheme | None = None  # None while it stays local
    reason: str = ""
    memory: int = 0  # what it takes from the budget

    @property
    def name(self) -> str:
        first, *others = (site.name for site in self.sites)
        parent = first[: first.rfind(".") + 1]
        names = [first, *(name.removeprefix(parent) for name in others)]
        return (" → " if self.merged else " + ").join(names)

    @property
    def outputs(self) -> int:
        return self.sites[-1].outputs if self.merged else sum(site.outputs for site in self.sites)

    @property
    def inputs(self) -> int:
        return self.sites[0].inputs

    @property
    def is_convolution(self) -> bool:
        return self.sites[0].kind == "convolution"

    def shape(self, *, hidden: bool) -> ProductShape:
        return ProductShape(self.outputs, self.inputs, hidden, is_kernel=self.is_convolution)

    def work(self, *, hidden: bool = False) -> float:
        """Multiplications for each value on the wire."""
        site, returned = self.sites[0], self.shape(hidden=hidden).reply_words
        sent = site.weight.shape[1] * site.groups if self.is_convolution else self.inputs
        return self.outputs * self.inputs / (sent + returned)

    def matrix(self, sources: list[Source]) -> Tensor:
        matrices = [source.matrix() for source in sources]
        if self.merged:
            product = functools.reduce(lambda a, b: b @ a, (m.double() for m in matrices))
            return product.to(torch.promote_types(matrices[0].dtype, torch.float32))
        return torch.cat(matrices) if len(matrices) > 1 else matrices[0]


@dataclass
class Decisions:
    """Where each of a module's weights goes, and the trace that this rests on."""

    units: list[Unit] = field(default_factory=list)
    for_inference: bool = False
    trace: Trace | None = None


def place(session: Session, module: nn.Module, example: object, options: Options) -> Decisions:
    sites = find_sites(module)
    kept = matching_modules(module, options.keep_local, "keep_local")
    untouched = all(site.weight.requires_grad for site in sites)
    result = Decisions(
        for_inference=untouched and not (module.training and torch.is_grad_enabled())
    )
    result.trace = None if example is None else trace(module, sites, example)
    hidden = session.hides(options.hide)
    movable = []
    for site in sites:
        if reason := _why_it_cannot_go(site, kept, result, hidden):
            result.units.append(Unit([site], reason=reason))
        else:
            movable.append(site)
    candidates = _fuse(module, movable, example, result, options, hidden)
    for unit in candidates:
        was_traced = result.trace is not None and len(unit.sites) > 1
        unit.input_stays = was_traced or _has_known_caller(module, unit.sites[0])
    planner = session.planner()
    # Those that gain most from lattice pads choose first.
    for unit in sorted(candidates, key=Unit.work, reverse=True):
        unit.reason = _why_it_is_wasteful(unit, options, hidden)
        if not unit.reason and options.placement == "fastest":
            trial = _choose_scheme(planner.trial(), unit, options, hidden)
            unit.reason = "" if _may_win(session, unit, trial) else QUICKER_HERE
        if not unit.reason:
            left = planner.left
            unit.scheme = _choose_scheme(planner, unit, options, hidden)
            unit.reason, unit.memory = _why_it_goes(unit, options), left - planner.left
    order = {site: index for index, site in enumerate(sites)}
    result.units = sorted(result.units + candidates, key=lambda unit: order[unit.sites[0]])
    return result


def matching_modules(module: nn.Module, patterns: Sequence[str], option: str) -> list[str]:
    names = [name for name, _ in module.named_modules(remove_duplicate=False)]
    names += [name for name, _ in module.named_parameters()] if option == "keep_local" else []
    found = []
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern)
        if not matches:
            raise InputError(f"{option}= names {pattern!r}, but the module has no such part")
        found += matches
    return found


def _why_it_cannot_go(site: Site, kept: list[str], decided: Decisions, hidden: bool) -> str:
    if any(f"{name}.".startswith(f"{part}.") for name in site.names for part in kept):
        return "in keep_local"
    if site.weight.requires_grad and not decided.for_inference:
        return "requires gradients"
    if site.kind == "convolution" and hidden:
        return "a convolution cannot be hidden; hide=False declares it public"
    if max(site.outputs, site.inputs) > MAX_FEATURES:
        return f"wider than {MAX_FEATURES:,}"
    if decided.trace and site in decided.trace.other_ops:
        return f"also used by {decided.trace.other_ops[site]}"
    return ""


def _fuse(
    module: nn.Module,
    sites: list[Site],
    example: object,
    decided: Decisions,
    options: Options,
    hidden: bool,
) -> list[Unit]:
    units: list[Unit] = []
    if options.fuse and options.placement != "fastest":
        # A bias is folded into the next layer, so it must not be learning.
        worthy = [s for s in sites if not _why_it_is_wasteful(Unit([s]), options, hidden)]
        frozen = [
            s for s in worthy if decided.for_inference or s.bias is None or not s.bias.requires_grad
        ]
        if decided.trace:
            chains = unbroken(module, decided.trace.chains(frozen), example)
        else:
            chains = guess_chains(module, frozen)
        units += [Unit(chain, merged=True) for chain in chains]
    if options.fuse:
        free = _not_in(units, sites)
        stacks = decided.trace.stacks(free) if decided.trace else guess_stacks(free)
        units += [unit for unit in map(Unit, stacks) if unit.outputs <= MAX_FEATURES]
    return units + [Unit([site]) for site in _not_in(units, sites)]


def _has_known_caller(module: nn.Module, site: Site) -> bool:
    """Whether torch's or transformers' code multiplies by it, which leaves shared inputs be."""
    path = site.names[0].rpartition(".")[0]
    if isinstance(module.get_submodule(path), nn.MultiheadAttention | nn.RNNBase):
        return True
    caller = module.get_submodule(path.rpartition(".")[0])
    return type(caller).__module__.startswith("transformers.models.")


def _not_in(units: list[Unit], sites: list[Site]) -> list[Site]:
    taken = {site for unit in units for site in unit.sites}
    return [site for site in sites if site not in taken]


def _why_it_is_wasteful(unit: Unit, options: Options, hidden: bool) -> str:
    site = unit.sites[0]
    if options.placement == "all":
        return ""
    if site.groups > 1 and site.weight.shape[1] == 1:
        return "depthwise"
    if unit.work() < _LEAST_WORK:
        return "tiny"
    if site.kind == "recurrent":
        return "a round trip for every step"
    if hidden and unit.work(hidden=True) < _LEAST_HIDDEN_WORK:
        return "too narrow to hide; hide=False declares it public"
    return ""


def _choose_scheme(planner: SchemePlanner, unit: Unit, options: Options, hidden: bool) -> Scheme:
    is_double = unit.sites[0].weight.dtype == torch.float64
    high = options.precision == "high" or (options.precision == "auto" and is_double)
    return planner.choose(unit.shape(hidden=hidden), options.pads, high=high)


def _why_it_goes(unit: Unit, options: Options) -> str:
    if len(unit.sites) > 1:
        return "merged" if unit.merged else "stacked: they share an input"
    return {"auto": "large enough", "all": "can go", "fastest": "may be quicker"}[options.placement]


def _may_win(session: Session, unit: Unit, scheme: Scheme) -> bool:
    # A convolution's time depends on its input's size, which a probe cannot know.
    sent_rows = functools.partial(rows_to_send, session.level)
    return not unit.is_convolution and fastest.may_win(measure_speeds(session), scheme, sent_rows)
