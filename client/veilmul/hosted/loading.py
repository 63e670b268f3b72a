"""`Client.model`: from a name to a module."""

from typing import Any

import torch
from torch import Tensor, nn

from veilmul.hosted.cache import Cache
from veilmul.hosted.contents import Contents
from veilmul.hosted.listing import list_models
from veilmul.hosted.pieces import Pieces
from veilmul.hosted.pins import Pin
from veilmul.hosted.tokenizer import read_tokenizer
from veilmul.hosted.unchecked import UncheckedModel
from veilmul.net.channel import printable
from veilmul.net.stored import Stored
from veilmul.offload.layers import ConvolutionLayer, DenseLayer
from veilmul.offload.ops import stand_in
from veilmul.offload.weight import View
from veilmul.progress import progress
from veilmul.remote import Remote, RemoteKernel
from veilmul.scheme import PadChoice
from veilmul.secret.encoding import NO_UNITS, Codec
from veilmul.session import Session
from veilmul.stats import Tally
from veilmul.terms import Known, make_term
from veilmul_common.errors import InputError, UnavailableError
from veilmul_common.jit import Fixed
from veilmul_common.manifest import (
    MANIFEST_KEY,
    matrix_id,
    require_model_name,
)
from veilmul_common.models.assembly import assemble, read_tensors, weight_rows
from veilmul_common.params import VISIBLE
from veilmul_common.sizes import size_text


def load_model(
    session: Session, name: str, root: str | None, pads: PadChoice, *, unchecked: bool
) -> nn.Module:
    require_model_name(name)
    roots = {model.name: model.root for model in list_models(session, session.link)}
    if name not in roots:
        raise InputError(f"the server has no model {name!r}; it has: {', '.join(roots) or 'none'}")
    pin, tally = Pin(session, name), Tally()
    pin.require(roots[name], root)
    loader = _Loader(session, roots[name])
    module: Any = loader.unchecked() if unchecked else loader.checked(pads)
    module.root, module.assets = roots[name], loader.assets()
    if "tokenizer.json" in module.assets:
        module.tokenizer = read_tokenizer(module.assets)
    pin.keep(roots[name])
    tally.lap("setup")
    session.meter.add(tally)
    return module


class _Loader:
    def __init__(self, session: Session, root: str) -> None:
        self._session, self._root = session, bytes.fromhex(root)
        self._pieces = Pieces(session, self._root)
        self._cache = Cache(session.keys, root)
        session.on_failure.append(self._cache.discard)
        memory = session.budget.limit
        cached = self._cache.read_contents(memory)
        self._is_filled = cached is not None
        self._contents = cached or Contents(self._pieces.read(MANIFEST_KEY).tobytes(), memory)

    def unchecked(self) -> nn.Module:
        contents = self._contents
        for name in contents.blobs:
            if name.startswith("asset") and not self._is_filled:
                contents.download_blob(self._pieces, name)
        return UncheckedModel(self._session, self._root, contents.manifest)

    def checked(self, pads: PadChoice) -> nn.Module:
        session, contents = self._session, self._contents
        sources = self._choose_pads(pads)
        dealer = session.dealer if "dealer" in sources else None
        if dealer and self._root.hex() not in {
            model.root for model in list_models(session, dealer)
        }:
            raise UnavailableError("the dealer does not host this model with the same root")
        # Built first, on blanks, so that a hostile program is refused before anything is fetched.
        layers: list[Any] = [_Late() for _ in contents.shapes]
        tensors = read_tensors(contents.manifest, contents.blobs.__getitem__)
        module = assemble(contents.manifest, tensors, self._weights(layers), session.budget.limit)
        integers = self._fill({i for i, source in enumerate(sources) if source == "precomputed"})
        with progress("Setting up", len(layers)) as advance:
            for index, source in enumerate(sources):
                layers[index].layer = self._layer(index, source, integers.pop(index, None))
                advance(1)
        return module

    def assets(self) -> dict[str, bytes]:
        assets, blobs = self._contents.manifest.assets, self._contents.blobs
        return {asset.name: blobs[f"asset.{i}"].tobytes() for i, asset in enumerate(assets)}

    def _choose_pads(self, pads: PadChoice) -> list[PadChoice]:
        room, sources, kept = self._session.room(), list[PadChoice](), 0
        for outputs, inputs, _, is_kernel in self._contents.shapes:
            scheme = room.choose(outputs, inputs, pads, convolution=is_kernel)
            sources.append("auto" if scheme.pads == "none" else scheme.pads)
            kept += 4 * outputs * inputs * (scheme.pads == "precomputed")
        if kept > room.limit:
            raise InputError(
                f"without a dealer, the client would hold {size_text(kept)} of the weights "
                "to make its pads. Connect with dealer=, or raise memory=."
            )
        return sources

    def _fill(self, wanted: set[int]) -> dict[int, Fixed]:
        """Complete the contents, and return the matrices that precomputed pads need."""
        contents, cache, integers = self._contents, self._cache, {}
        if not self._is_filled:
            integers = contents.download(self._pieces, wanted)
            cache.write_contents(contents)
        for index in wanted:
            cached = (
                None if index in integers else cache.read_matrix(index, contents.shapes[index][:2])
            )
            if cached is not None:
                integers[index] = cached
                continue
            if index not in integers:
                integers[index] = contents.download_matrix(self._pieces, index)
            cache.write_matrix(index, integers[index])
        return integers

    def _weights(self, layers: list[Any]) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        for matrix, layer in zip(self._contents.manifest.matrices, layers, strict=True):
            for weight, rows in weight_rows(matrix):
                view = View(_label(weight.names[0]), layer, rows, weight.flipped)
                remote = stand_in(view, tuple(weight.shape), torch.float32, "cpu")
                weights |= dict.fromkeys(weight.names, remote)
        return weights

    def _layer(self, index: int, pads: PadChoice, integers: Fixed | None) -> object:
        session, contents = self._session, self._contents
        outputs, inputs, groups, is_kernel = contents.shapes[index]
        first = contents.manifest.matrices[index].weights[0]
        units, factors = contents.scales(index)
        stored, name = Stored(matrix_id(self._root, index)), _label(first.names[0])
        known = Known(stored, contents.checks[index], integers=integers)
        if is_kernel:
            codec = Codec(VISIBLE, factors, units, NO_UNITS, hidden=False)
            kernel = RemoteKernel(session, pads, codec, [known])
            return ConvolutionLayer(name, kernel, tuple(first.shape), groups)
        known.hint_check = contents.hint_checks[index] if pads == "lattice" else None
        with session.setting_up(outputs, inputs, pads) as scheme:
            codec = Codec(scheme.params, factors, units, NO_UNITS, hidden=False)
            return DenseLayer(
                name, Remote(session, scheme, codec, [make_term(session, known, scheme)])
            )


class _Late:
    """A layer that is set up after the weights that point to it."""

    layer: object

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["layer"], name)


def _label(name: str) -> str:
    return printable(name).removesuffix(".weight")
