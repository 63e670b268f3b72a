"""Consecutive linear layers as one product.

The first layer returns a placeholder for its output. If that goes straight into the next layer, as
expected, the last one runs the merged matrix. If anything else touches it, it is computed locally.
So merging never changes what a model does, whatever its control flow.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from veilmul.offload.sources import Source
from veilmul.offload.weight import Layer, RemoteWeight

_ABOUT_SHAPE = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    Tensor.dim,
    Tensor.size,
}


class Chain:
    """Consecutive linear layers whose matrices are multiplied into one on the server."""

    def __init__(self, sources: list[Source], merged: Callable[[Tensor], Tensor]) -> None:
        self.sources = sources
        self.merged = merged
        self.broken = False  # a placeholder has had to be computed
        self.biases = [
            None if s.site.bias is None else s.site.bias.detach().clone() for s in sources
        ]
        # What the earlier layers' biases add to the last layer's product.
        self.offset = torch.zeros(sources[0].site.outputs, dtype=torch.float64)
        for bias, source in zip(self.biases, sources[1:], strict=False):
            self.offset = source.matrix().cpu().double() @ (
                self.offset + (0 if bias is None else bias.cpu())
            )


class ChainLayer(Layer):
    """The layer behind one weight of a chain."""

    def __init__(self, chain: Chain, place: int) -> None:
        self.chain, self.place = chain, place

    def linear(self, x: Tensor, rows: range, bias: Tensor | None) -> Tensor:
        chain, source = self.chain, self.chain.sources[self.place]
        is_last = self.place == len(chain.sources) - 1
        follows = isinstance(x, Pending) and x.awaits(self)
        if len(rows) == source.site.outputs:
            if isinstance(x, Pending) and follows and is_last:
                y = chain.merged(x.origin)
                y = y + chain.offset.to(y)
                return y if bias is None else y + bias
            if not is_last and (follows or self.place == 0) and self._is_own(bias):
                return Pending(self, x if follows else x.clone(), bias)
        return self.locally(x, bias, rows)

    def locally(self, x: Tensor, bias: Tensor | None, rows: range | None = None) -> Tensor:
        self.chain.broken = True
        matrix = self.chain.sources[self.place].matrix()
        x = x.computed() if isinstance(x, Pending) else x
        return F.linear(x, (matrix[rows.start : rows.stop] if rows else matrix).to(x), bias)

    def _is_own(self, bias: Tensor | None) -> bool:
        own = self.chain.biases[self.place]
        if bias is None or own is None:
            return bias is own
        learning = bias.requires_grad and torch.is_grad_enabled()
        return not learning and torch.equal(bias, own.to(bias))


class Pending(Tensor):
    """A layer's output that has not been computed."""

    link: ChainLayer
    x: Tensor
    _bias: Tensor | None
    _value: Tensor | None

    def __new__(cls, link: ChainLayer, x: Tensor, bias: Tensor | None) -> Self:
        shape = *x.shape[:-1], link.chain.sources[link.place].site.outputs
        pending: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=x.dtype, device=x.device)
        pending.link, pending.x, pending._bias, pending._value = link, x, bias, None
        return pending

    def __init__(self, *_: object) -> None:
        pass

    @property
    def origin(self) -> Tensor:
        return self.x.origin if isinstance(self.x, Pending) else self.x

    def awaits(self, link: object) -> bool:
        if not isinstance(link, ChainLayer) or self._value is not None:
            return False
        return link.chain is self.link.chain and link.place == self.link.place + 1

    def computed(self) -> Tensor:
        if self._value is None:
            self._value = self.link.locally(self.x, self._bias)
        return self._value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, Pending) and first._value is None:
            if func in _ABOUT_SHAPE:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if func is F.dropout and not kwargs.get("training", True):
                return first
            weight = args[1] if func is F.linear and len(args) > 1 else None
            if isinstance(weight, RemoteWeight) and first.awaits(weight.of.layer):
                return NotImplemented  # the weight's turn
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(_computed, (args, kwargs or {}))
        return func(*args, **kwargs)


def _computed(value: Any) -> Any:
    return value.computed() if isinstance(value, Pending) else value
