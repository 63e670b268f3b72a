"""A tensor that stands in for a weight on the server, so that a model's own code runs unchanged."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from veilmul_common.errors import InputError
from veilmul_common.protocol.geometry import Pair

Handler = Callable[..., Any]

HANDLERS: dict[object, Handler] = {}
"""By torch function. A handler returns NotImplemented for a use that it does not cover."""


def handles(*functions: object) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


class Layer(Protocol):
    """What computes with a weight in the weight's place. It overrides the uses that it supports."""

    def linear(self, x: Tensor, rows: range, bias: Tensor | None) -> Tensor:
        """`x` times those rows of the layer's matrix, plus the bias."""
        raise InputError("a convolution's weight cannot be used as a matrix")

    def convolve(
        self, x: Tensor, stride: Pair, padding: Pair, dilation: Pair, groups: int
    ) -> Tensor:
        raise InputError("a matrix cannot be used as a convolution's weight")

    def local_weight(self, view: "WeightView", use: str) -> Tensor:
        """The weight's values, for any other op."""
        raise view.refusal(use)


@dataclass(frozen=True)
class WeightView:
    """The part of a remote layer that one weight is."""

    name: str
    layer: Layer
    rows: range
    flipped: bool = False  # its shape is (inputs, outputs)

    def refusal(self, use: str) -> InputError:
        return InputError(
            f"{use} cannot work on the weight of {self.name!r}, which is on the server. Pass an "
            f"example to offload, or keep_local=[{self.name!r}], to keep it on the client."
        )


class RemoteWeight(Tensor):
    """A tensor that stands in for a weight. It has a shape and a type, but no values."""

    of: WeightView

    def __new__(
        cls, of: WeightView, shape: tuple[int, ...], dtype: torch.dtype, device: Any
    ) -> Self:
        weight: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.of = of
        return weight

    def __init__(self, *_: object) -> None:
        pass

    def like(self, dtype: Any = None, device: Any = None, **changes: Any) -> "RemoteWeight":
        shape = changes.pop("shape", self.shape)
        view = replace(self.of, **changes)
        return RemoteWeight(view, shape, dtype or self.dtype, device or self.device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = HANDLERS[func](*args, **kwargs) if func in HANDLERS else NotImplemented
        if result is not NotImplemented:
            return result
        with torch._C.DisableTorchFunctionSubclass():  # shapes and types are answered here
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Only an op that needs the values gets this far."""
        args, kwargs = tree_map(lambda arg: _local(arg, str(func)), (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return torch.nn.Parameter(self.like(), requires_grad=False)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise self.of.refusal("pickling")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"RemoteWeight({self.of.name!r}, shape={tuple(self.shape)})"


def _local(value: Any, use: str) -> Any:
    return value.of.layer.local_weight(value.of, use) if isinstance(value, RemoteWeight) else value


@handles(Tensor.detach, torch.detach, Tensor.contiguous, Tensor.data.__get__)  # type: ignore[attr-defined]
def _same(weight: RemoteWeight, **_: Any) -> Tensor:
    return weight.like()


def _converting(method: Any) -> Handler:
    def convert(weight: Any, *args: Any, **kwargs: Any) -> Any:
        def stand_in(value: Any) -> Any:
            if not isinstance(value, RemoteWeight):
                return value
            return torch.empty((0,) * value.dim(), dtype=value.dtype, device=value.device)

        args, kwargs = tree_map(stand_in, (args, kwargs))
        converted = method(stand_in(weight), *args, **kwargs)  # also for `x.to(weight)`
        if not isinstance(weight, RemoteWeight) or not isinstance(converted, Tensor):
            return converted
        return weight.like(converted.dtype, converted.device)

    return convert


for _name in ("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"):
    HANDLERS[getattr(Tensor, _name)] = _converting(getattr(Tensor, _name))


@handles(torch._has_compatible_shallow_copy_type)
def _never_in_place(*_: Any) -> bool:
    return False  # so that Module.to replaces the parameter


@handles(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _stay_frozen(weight: RemoteWeight, requires_grad: bool = True) -> Tensor:
    if requires_grad:
        raise weight.of.refusal("training")
    return weight


@handles(Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.data.__set__)  # type: ignore[attr-defined]
def _needs_values(*args: Any, **_: Any) -> Any:
    weight = next(arg for arg in tree_leaves(args) if isinstance(arg, RemoteWeight))
    raise weight.of.refusal("reading or writing values")


@handles(Tensor.t, torch.t, Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
def _flip(weight: RemoteWeight) -> Any:
    if weight.dim() != 2:
        return NotImplemented
    return weight.like(shape=weight.shape[::-1], flipped=not weight.of.flipped)


@handles(Tensor.transpose, torch.transpose)
def _transpose(weight: RemoteWeight, dim0: int, dim1: int) -> Any:
    return _flip(weight) if (dim0 - dim1) % 2 else NotImplemented


def _splitting(method: Any) -> Handler:
    def split(weight: RemoteWeight, *args: Any, **kwargs: Any) -> Any:
        if weight.dim() != 2 or weight.of.flipped:
            return NotImplemented
        parts, start = [], 0
        for part in method(torch.empty(weight.shape, device="meta"), *args, **kwargs):
            if part.shape[1] != weight.shape[1]:
                return NotImplemented
            parts.append(
                weight.like(shape=part.shape, rows=weight.of.rows[start : start + len(part)])
            )
            start += len(part)
        return tuple(parts) if start == len(weight) else NotImplemented

    return split


for _method in (Tensor.chunk, torch.chunk, Tensor.split, torch.split):
    HANDLERS[_method] = _splitting(_method)
