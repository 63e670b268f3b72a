"""Making the offloaded copy of a module."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

from veilmul.core.scheme import Scheme
from veilmul.core.session import Session
from veilmul.core.upload import upload_kernel, upload_matrix
from veilmul.offload import dropping
from veilmul.offload.batches import follow_batches
from veilmul.offload.checkpoints import keep_checkpoints_whole
from veilmul.offload.copies import copy_with
from veilmul.offload.fastest import Race
from veilmul.offload.freezing import freeze
from veilmul.offload.layers import ConvolutionLayer, DenseLayer
from veilmul.offload.merging import Chain, ChainLayer
from veilmul.offload.options import Options
from veilmul.offload.placement import QUICKER_HERE, Unit, place
from veilmul.offload.sources import Source
from veilmul.offload.weight import Layer, RemoteWeight, WeightView
from veilmul.support import arrays
from veilmul.support.progress import progress
from veilmul_common.arrays import Array
from veilmul_common.errors import InputError
from veilmul_common.models.sites import Site

_Module = TypeVar("_Module", bound=nn.Module)


def require_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise InputError(f"expected a torch.nn.Module, got {type(module).__name__}")
    if any(isinstance(weight, RemoteWeight) for weight in module.parameters()):
        raise InputError("this module is offloaded already; pass the original")


def offload(session: Session, module: _Module, example: object, options: Options) -> _Module:
    session.refuse_if_closed()
    require_module(module)
    module, change = dropping.without(module, options.drop, example)
    if change is not None:
        warnings.warn(dropping.describe_change(change), stacklevel=3)
    placement = place(session, module, example, options)
    going = [(unit, unit.scheme) for unit in placement.units if unit.scheme]
    views: dict[Site, WeightView] = {}
    sources: dict[str, Source] = {}
    with progress("Offloading", sum(unit.outputs * unit.inputs for unit, _ in going)) as advance:
        for unit, scheme in going:
            own = [Source(site) for site in unit.sites]
            views |= _Uploader(session, unit.name, scheme, options).views(unit, own)
            sources |= {name: s for s in own if s.site in views for name in s.site.names}
            advance(unit.outputs * unit.inputs)
    if not views:
        warnings.warn(_why_nothing_goes(placement.units), stacklevel=3)
    twin = copy_with(module, views)
    if views:
        keep_checkpoints_whole(twin, sources)
        follow_batches(twin)
        if placement.for_inference:
            freeze(twin)
    return twin


class _Uploader:
    def __init__(self, session: Session, name: str, scheme: Scheme, options: Options) -> None:
        self._session, self._name, self._scheme, self._options = session, name, scheme, options

    def views(self, unit: Unit, sources: list[Source]) -> dict[Site, WeightView]:
        """Upload a unit, and say what each of its weights has become."""
        first, layers = unit.sites[0], list[Layer]()
        if unit.is_convolution:
            layers = [self._convolution(sources[0].weight, first.groups)]
        else:
            matrix = functools.partial(unit.matrix, sources)
            dense = self._dense(matrix, self._scheme.pads.name, input_stays=unit.input_stays)
            if self._options.placement == "fastest":
                race = dense.shortcut = Race(dense.remote, unit.matrix(sources))
                if not race.ever_remote:
                    dense.remote.close()
                    unit.reason = QUICKER_HERE
                    return {}
            layers = [dense] * len(sources)
            if unit.merged:
                chain = Chain(sources, dense)
                layers = [ChainLayer(chain, place) for place in range(len(sources))]
        views, row = {}, 0
        for site, layer in zip(unit.sites, layers, strict=True):
            views[site] = WeightView(site.name, layer, range(row, row + site.outputs), site.flipped)
            row += 0 if unit.merged else site.outputs
        return views

    def _dense(
        self, matrix: Callable[[], Tensor], pads: str, *, input_stays: bool = False
    ) -> DenseLayer:
        # A layer's inputs are in one unit, so an output far below the others is no loss.
        remote = upload_matrix(
            self._session, self._values(matrix()), pads=pads,
            hide=self._scheme.shape.hidden, high=self._scheme.high, watch_losses=False,
        )  # fmt: skip
        return DenseLayer(
            self._name,
            remote,
            lambda: self._dense(lambda: matrix().T, self._options.pads),
            input_stays=input_stays,
        )

    def _convolution(self, weight: Callable[[], Tensor], groups: int) -> ConvolutionLayer:
        def mirrored() -> Tensor:
            by_group = weight().unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
            return by_group.flip(list(range(2, by_group.dim())))

        site = Site(weight(), "convolution")
        shape = site.weight.shape
        remote = upload_kernel(
            self._session, self._values(site.matrix), shape[2:].numel(), groups,
            pads=self._scheme.pads.name, high=self._scheme.high,
        )  # fmt: skip
        return ConvolutionLayer(
            self._name, remote, shape, groups, lambda: self._convolution(mirrored, groups)
        )

    def _values(self, matrix: Tensor) -> Array:
        return arrays.read_matrix(arrays.as_array(matrix, self._name), self._name)


def _why_nothing_goes(units: list[Unit]) -> str:
    reasons = Counter(unit.reason for unit in units)
    counts = "; ".join(f"{count} × {reason}" for reason, count in reasons.most_common())
    advice = " For inference, call .eval() first." if "requires gradients" in reasons else ""
    return f"nothing is offloaded: {counts or 'the module has no linear layers'}.{advice}"
