"""A local run on an example, which shows how each weight is used."""

import itertools
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from veilmul.offload.copies import copy_with, run_example, sharing_copy
from veilmul.offload.layers import sent_geometry
from veilmul.offload.merging import Chain, ChainLayer
from veilmul.offload.sources import Source
from veilmul.offload.weight import Layer, WeightView
from veilmul_common.models.sites import Site
from veilmul_common.protocol.geometry import Geometry, Pair


class Use(NamedTuple):
    """One product with a weight, as a trace saw it."""

    rows: int
    seconds: float
    input: int  # equal for uses that read one unchanged tensor
    after: Site | None  # the layer whose output that is
    geometry: Geometry | None = None


@dataclass
class Trace:
    """A record of how a run on an example used each weight."""

    uses: dict[Site, list[Use]]
    other_ops: dict[Site, str] = field(default_factory=dict)
    seconds: float = 0.0

    def stacks(self, sites: list[Site]) -> list[list[Site]]:
        """Weights that always read the same inputs."""
        by_inputs: dict[tuple[object, ...], list[Site]] = {}
        for site in sites:
            if site.kind == "dense" and (uses := self.uses[site]):
                by_inputs.setdefault(tuple(use.input for use in uses), []).append(site)
        return [stack for stack in by_inputs.values() if len(stack) > 1]

    def chains(self, sites: list[Site]) -> list[list[Site]]:
        """Runs of layers in which each reads the last one's output."""
        chains: dict[Site | None, list[Site]] = {}  # by their last layer
        once = [site for site in sites if site.kind == "dense" and len(self.uses[site]) == 1]
        for site in sorted(once, key=lambda site: self.uses[site][0].input):
            chains[site] = [*chains.pop(self.uses[site][0].after, []), site]
        return [chain for chain in chains.values() if len(chain) > 1]


def trace(module: nn.Module, sites: list[Site], example: object) -> Trace:
    record, inputs = Trace({site: [] for site in sites}), _Inputs()
    views = {
        site: WeightView(
            site.name, _Recorder(site, record, inputs), range(site.outputs), site.flipped
        )
        for site in sites
    }
    with torch.inference_mode(False):  # or tensors would have no versions
        twin = copy_with(module, views)
        start = time.perf_counter()
        run_example(twin, example)
    record.seconds = time.perf_counter() - start
    return record


def unbroken(module: nn.Module, chains: list[list[Site]], example: object) -> list[list[Site]]:
    """The chains whose inner results nothing else reads."""
    trials, views = [], {}
    for sites in chains:
        outputs = sites[-1].outputs
        chain = Chain([*map(Source, sites)], lambda x, n=outputs: x.new_zeros(*x.shape[:-1], n))  # type: ignore[misc]
        trials.append(chain)
        for place, site in enumerate(sites):
            views[site] = WeightView(
                site.name, ChainLayer(chain, place), range(site.outputs), site.flipped
            )
    if chains:
        run_example(copy_with(sharing_copy(module), views), example)
    return [sites for sites, chain in zip(chains, trials, strict=True) if not chain.broken]


class _Inputs:
    """Numbers the tensors that layers read. A tensor that was changed in place gets a new one."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._known = WeakTensorKeyDictionary()

    def number(self, x: Tensor) -> tuple[int, Site | None]:
        if self._known.get(x, (None,))[0] != _version(x):
            self.mark(x, None)
        return self._known[x][1:]

    def mark(self, x: Tensor, made_by: Site | None) -> None:
        self._known[x] = _version(x), next(self._numbers), made_by


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


class _Recorder(Layer):
    def __init__(self, site: Site, record: Trace, inputs: _Inputs) -> None:
        self._site, self._record, self._inputs = site, record, inputs

    def linear(self, x: Tensor, rows: range, bias: Tensor | None) -> Tensor:
        start, (number, after) = time.perf_counter(), self._inputs.number(x)
        y = F.linear(x, self._site.matrix[rows.start : rows.stop], bias)
        self._inputs.mark(y, self._site)
        use, uses = (
            Use(x.shape[:-1].numel(), time.perf_counter() - start, number, after),
            self._uses,
        )
        if uses and uses[-1].input == number and len(rows) < self._site.outputs:
            use = use._replace(seconds=use.seconds + uses.pop().seconds)  # parts of one product
        uses.append(use)
        return y

    def convolve(
        self, x: Tensor, stride: Pair, padding: Pair, dilation: Pair, groups: int
    ) -> Tensor:
        start, weight = time.perf_counter(), self._site.weight
        kernel = weight if weight.dim() == 4 else weight[:, :, None]
        y = F.conv2d(x, kernel, None, stride, padding, dilation, groups)
        _, geometry = sent_geometry(x, weight.shape, stride, padding, dilation, groups)
        self._uses.append(Use(len(x), time.perf_counter() - start, -1, None, geometry))
        return y

    def local_weight(self, view: WeightView, use: str) -> Tensor:
        self._record.other_ops[self._site] = use
        if self._site.kind == "convolution":
            return self._site.weight.detach().clone()  # the op might change it
        rows = self._site.matrix[view.rows.start : view.rows.stop].clone()
        return rows.T if view.flipped else rows

    @property
    def _uses(self) -> list[Use]:
        return self._record.uses[self._site]
