"""Remote layers: a matrix or a kernel on the server, with gradients through its transpose."""

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from veilmul.core.kernel import RemoteKernel
from veilmul.core.remote import RemoteMatrix
from veilmul.offload import calls
from veilmul.offload.batches import current_batch, within_batch
from veilmul.offload.weight import Layer
from veilmul_common.errors import InputError
from veilmul_common.protocol.geometry import Geometry, Pair
from veilmul_common.protocol.params import MAX_PAYLOAD_BYTES

_MOST_VALUES = MAX_PAYLOAD_BYTES // 16  # of one sample, in or out, even in high precision

_Layer = TypeVar("_Layer")


class _Transposable(Layer, Generic[_Layer]):
    def __init__(self, name: str, upload_transpose: Callable[[], _Layer] | None) -> None:
        self.name = name
        self._upload_transpose = upload_transpose
        self._transpose: _Layer | None = None
        self._lock = threading.Lock()

    @property
    def transpose(self) -> _Layer:
        """A second upload, made when the first gradient needs it."""
        if self._upload_transpose is None:
            raise InputError(f"gradients cannot flow through {self.name!r}: it is a hosted layer")
        with self._lock:
            self._transpose = self._transpose or self._upload_transpose()
            return self._transpose


class _Linear(torch.autograd.Function):
    """A linear map given as a pair of functions: itself and its transpose."""

    @staticmethod
    def forward(context: Any, x: Tensor, forward: Any, backward: Any) -> Tensor:
        context.transpose, context.batch = backward, current_batch(x)
        return forward(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        with within_batch(context.batch):
            return context.transpose(gradients[0]), None, None


def _apply(
    x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]
) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        return _Linear.apply(x, forward, backward)  # type: ignore[no-untyped-call]
    return forward(x)


class _Shared(NamedTuple):
    """A product of which only some rows have been asked for so far."""

    x: Tensor
    was: Tensor  # a copy, since a write through `x.data` or NumPy leaves the version as it was
    history: tuple[object, ...]
    y: Tensor
    given: set[range]


class DenseLayer(_Transposable["DenseLayer"]):
    """One matrix on the server, which may be a stack of several layers' weights.

    Stacked layers share a product unless their input was written to in between. That is decided
    by the tensor's version and not by its values, or the number of calls would depend on the data.
    Under `inference_mode` there are no versions, so they share only if `input_stays` is known.
    """

    def __init__(
        self,
        name: str,
        remote: RemoteMatrix,
        upload_transpose: Callable[[], "DenseLayer"] | None = None,
        *,
        input_stays: bool,
    ) -> None:
        super().__init__(name, upload_transpose)
        self.remote = remote
        self._input_stays = input_stays
        self.shortcut: Callable[[Tensor], Tensor | None] | None = None  # may compute locally
        self._threads = threading.local()

    def __call__(self, x: Tensor) -> Tensor:
        if self.shortcut and (y := self.shortcut(x)) is not None:
            return y
        return _apply(
            x, lambda x: calls.multiply(self.remote, x, self.name), lambda g: self.transpose(g)
        )

    def linear(self, x: Tensor, rows: range, bias: Tensor | None) -> Tensor:
        y = self(x) if len(rows) == self.remote.scheme.shape.outputs else self._part(x, rows)
        return y if bias is None else y.add_(bias)

    def _part(self, x: Tensor, rows: range) -> Tensor:
        shared: _Shared | None = getattr(self._threads, "shared", None)
        is_real = calls.rehearsal.get() is None
        version = None if x.is_inference() else x._version
        history = x.grad_fn, x.requires_grad and torch.is_grad_enabled(), is_real, version
        if not (
            shared
            and shared.x is x
            and shared.history == history
            and (version is not None or self._input_stays)
            and rows not in shared.given
            and torch.equal(shared.was, _bits(x))
        ):
            shared = _Shared(x, _bits(x).clone(), history, self(x), set())
        shared.given.add(rows)
        self._threads.shared = shared if sum(map(len, shared.given)) < shared.y.shape[-1] else None
        return shared.y[..., rows.start : rows.stop].clone(memory_format=torch.contiguous_format)


def _bits(x: Tensor) -> Tensor:
    """Compared as bits, or a NaN would cause an extra call and so show itself to the server."""
    return x.detach().view({2: torch.int16, 4: torch.int32}.get(x.element_size(), torch.int64))


class ConvolutionLayer(_Transposable["ConvolutionLayer"]):
    """One convolution kernel on the server, for inputs of any size."""

    def __init__(
        self,
        name: str,
        remote: RemoteKernel,
        shape: tuple[int, ...],
        groups: int,
        upload_transpose: Callable[[], "ConvolutionLayer"] | None = None,
    ) -> None:
        super().__init__(name, upload_transpose)
        self.remote = remote
        self._shape = shape
        self._groups = groups

    def convolve(
        self, x: Tensor, stride: Pair, padding: Pair, dilation: Pair, groups: int
    ) -> Tensor:
        if groups != self._groups:
            raise InputError(f"{self.name!r} was uploaded with {self._groups} groups, not {groups}")
        x, geometry = sent_geometry(x, self._shape, stride, padding, dilation, groups)
        if min(geometry.out_size) < 1:
            raise InputError(
                f"the input of {self.name!r}, {geometry.size}, is smaller than its kernel"
            )
        return self._run(x, geometry)

    def _run(self, x: Tensor, geometry: Geometry) -> Tensor:
        padded = geometry.in_channels * math.prod(geometry.padded_size)
        if max(padded, geometry.outputs) > _MOST_VALUES and max(geometry.out_size) > 1:
            return self._in_halves(x, geometry)

        def forward(x: Tensor) -> Tensor:
            y = calls.multiply(self.remote.at(geometry), x.flatten(1), self.name)
            # Not a view, so that autograd lets later ops change it in place.
            return y.view(len(x), geometry.out_channels, *geometry.out_size).detach()

        return _apply(x, forward, lambda gradient: self._backward(gradient, geometry))

    def _in_halves(self, x: Tensor, geometry: Geometry) -> Tensor:
        """A sample too large for one message is cut across its longer side."""
        top, left = geometry.padding
        x = F.pad(x, (left, left, top, top))
        axis = int(geometry.out_size[1] > geometry.out_size[0])
        count, stride = geometry.out_size[axis], geometry.stride[axis]
        reach = geometry.dilation[axis] * (geometry.kernel[axis] - 1) + 1
        halves = []
        for start, stop in ((0, count // 2), (count // 2, count)):
            half = x.narrow(2 + axis, start * stride, (stop - start - 1) * stride + reach)
            size = half.shape[2], half.shape[3]
            halves.append(self._run(half, replace(geometry, size=size, padding=(0, 0))))
        return torch.cat(halves, dim=2 + axis)

    def _backward(self, gradient: Tensor, geometry: Geometry) -> Tensor:
        """The mirrored kernel over the gradient, spread out by the stride."""
        reach = [d * (k - 1) for d, k in zip(geometry.dilation, geometry.kernel, strict=True)]
        size = [padded + r for padded, r in zip(geometry.padded_size, reach, strict=True)]
        spread = gradient.new_zeros(*gradient.shape[:2], *size)
        places = spread[:, :, reach[0] :: geometry.stride[0], reach[1] :: geometry.stride[1]]
        places[:, :, : gradient.shape[2], : gradient.shape[3]] = gradient
        top, left = geometry.padding
        spread = F.pad(spread, (-left, -left, -top, -top))
        return self.transpose.convolve(spread, (1, 1), (0, 0), geometry.dilation, geometry.groups)


def sent_geometry(
    x: Tensor, shape: tuple[int, ...], stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> tuple[Tensor, Geometry]:
    """What is worth sending of `x` for a kernel of this shape, and how the server is to read it."""
    kernel = (shape[2] if len(shape) == 4 else 1), shape[-1]
    if kernel == (1, 1) and padding == (0, 0):
        x, stride = x[:, :, :: stride[0], :: stride[1]], (1, 1)
    size = x.shape[2], x.shape[3]
    return x, Geometry(x.shape[1], shape[0], groups, size, kernel, stride, padding, dilation)
