"""`Client.model`: from a name to a module."""

from typing import Any

import torch
from torch import Tensor, nn

from veilmul.core.costs import Costs
from veilmul.core.kernel import RemoteKernel
from veilmul.core.remote import RemoteMatrix
from veilmul.core.scheme import Scheme
from veilmul.core.session import Session
from veilmul.hosted.cache import Cache
from veilmul.hosted.contents import Contents
from veilmul.hosted.listing import list_models
from veilmul.hosted.pieces import Pieces
from veilmul.hosted.pins import Trust
from veilmul.hosted.tokenizer import read_tokenizer
from veilmul.hosted.unchecked import UncheckedModel
from veilmul.net.stored import StoredMatrix
from veilmul.offload.batches import follow_batches
from veilmul.offload.layers import ConvolutionLayer, DenseLayer
from veilmul.offload.ops import stand_in
from veilmul.offload.weight import Layer, WeightView
from veilmul.secret.encoding import Codec
from veilmul.secret.pads.catalog import PadChoice
from veilmul.support.progress import progress
from veilmul.support.stats import Tally
from veilmul_common.arrays import Fixed
from veilmul_common.errors import InputError, UnavailableError
from veilmul_common.models.assembly import assemble, read_tensors, weight_rows
from veilmul_common.models.manifest import MANIFEST_KEY, matrix_id, require_model_name
from veilmul_common.protocol.geometry import Pair
from veilmul_common.protocol.shapes import ProductShape
from veilmul_common.sizes import size_text
from veilmul_common.text import server_text


def load_model(
    session: Session, name: str, root: str | None, pads: PadChoice, *, unchecked: bool
) -> nn.Module:
    require_model_name(name)
    roots = {model.name: model.root for model in list_models(session, session.link)}
    if name not in roots:
        raise InputError(f"the server has no model {name!r}; it has: {', '.join(roots) or 'none'}")
    # An embedded server hosts the user's own folder, and its port means nothing the next time.
    trust = Trust(session.options.keys, name, session.link.endpoint.address, session.level)
    lasting, tally = not session.owns_server, Tally()
    if lasting or root is not None:
        trust.require(roots[name], root)
    loader = _Loader(session, roots[name])
    module: Any = loader.unchecked() if unchecked else loader.checked(pads)
    module.root, module.assets = roots[name], loader.assets()
    if "tokenizer.json" in module.assets:
        module.tokenizer = read_tokenizer(module.assets)
    if lasting:
        trust.keep(roots[name], named=root is not None)
    tally.lap("setup")
    session.meter.add(tally)
    return module


class _Loader:
    def __init__(self, session: Session, root: str) -> None:
        self._session, self._root = session, bytes.fromhex(root)
        self._pieces = Pieces(session, self._root)
        self._cache = Cache(session.options.keys, root)
        memory = session.budget.limit
        cached = self._cache.read_contents(memory)
        self._is_filled = cached is not None
        self._contents = cached or Contents(self._pieces.read(MANIFEST_KEY).tobytes(), memory)
        if self._contents.secrets:
            session.depend_on(self._cache.vectors_of(self._contents))

    def unchecked(self) -> nn.Module:
        contents = self._contents
        for name in contents.blobs:
            if name.startswith("asset") and not self._is_filled:
                contents.download_blob(self._pieces, name)
        return UncheckedModel(self._session, self._root, contents.manifest)

    def checked(self, pads: PadChoice) -> nn.Module:
        session, contents = self._session, self._contents
        schemes = self._plan(pads)
        if session.dealer and any(scheme.pads.needs_dealer for scheme in schemes):
            dealers_roots = {model.root for model in list_models(session, session.dealer)}
            if self._root.hex() not in dealers_roots:
                raise UnavailableError("the dealer does not host this model with the same root")
        # Built first, on blanks, so that a hostile program is refused before anything is fetched.
        layers = [_LateLayer() for _ in contents.shapes]
        tensors = read_tensors(contents.manifest, contents.blobs.__getitem__)
        module = assemble(contents.manifest, tensors, self._weights(layers), session.budget.limit)
        kept = self._fill({i for i, scheme in enumerate(schemes) if scheme.pads.keeps_matrix})
        with progress("Setting up", len(layers)) as advance:
            for index, scheme in enumerate(schemes):
                contents.secrets[index].integers = kept.pop(index, None)
                layers[index].ready = self._layer(index, scheme)
                advance(1)
        follow_batches(module)
        return module

    def assets(self) -> dict[str, bytes]:
        assets, blobs = self._contents.manifest.assets, self._contents.blobs
        return {asset.name: blobs[f"asset.{i}"].tobytes() for i, asset in enumerate(assets)}

    def _plan(self, pads: PadChoice) -> list[Scheme]:
        planner = self._session.planner()
        schemes = [
            planner.choose(ProductShape(outputs, inputs, is_kernel=is_kernel), pads)
            for outputs, inputs, _, is_kernel in self._contents.shapes
        ]
        kept = sum(Costs(scheme).kept_memory for scheme in schemes)
        if kept > self._session.budget.limit:
            raise InputError(
                f"without a dealer, the client would hold {size_text(kept)} of the weights "
                "to make its pads. Connect with dealer=, or raise memory=."
            )
        return schemes

    def _fill(self, wanted: set[int]) -> dict[int, Fixed]:
        """Complete the contents, and return the matrices that are wanted for making pads."""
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

    def _weights(self, layers: list["_LateLayer"]) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        for matrix, layer in zip(self._contents.manifest.matrices, layers, strict=True):
            for weight, rows in weight_rows(matrix):
                view = WeightView(_label(weight.names[0]), layer, rows, weight.flipped)
                remote = stand_in(view, tuple(weight.shape), torch.float32, "cpu")
                weights |= dict.fromkeys(weight.names, remote)
        return weights

    def _layer(self, index: int, planned: Scheme) -> Layer:
        session, contents = self._session, self._contents
        matrix = contents.manifest.matrices[index]
        first, (units, factors) = matrix.weights[0], contents.scales(index)
        name = _label(first.names[0])
        codec = Codec(factors, units)
        matrices = {StoredMatrix(matrix_id(self._root, index)): contents.secrets[index]}
        if planned.shape.is_kernel:
            kernel = RemoteKernel(session, planned, codec, matrices)
            return ConvolutionLayer(name, kernel, tuple(first.shape), matrix.groups)
        with session.setting_up(planned.shape, planned.pads.name) as scheme:
            # Its publisher traced it, or else transformers' own code calls it.
            remote = RemoteMatrix(session, scheme, codec, matrices)
            return DenseLayer(name, remote, input_stays=True)


class _LateLayer(Layer):
    """A layer that is set up after the weights that point to it."""

    ready: Layer

    def linear(self, x: Tensor, rows: range, bias: Tensor | None) -> Tensor:
        return self.ready.linear(x, rows, bias)

    def convolve(
        self, x: Tensor, stride: Pair, padding: Pair, dilation: Pair, groups: int
    ) -> Tensor:
        return self.ready.convolve(x, stride, padding, dilation, groups)


def _label(name: str) -> str:
    return server_text(name).removesuffix(".weight")
