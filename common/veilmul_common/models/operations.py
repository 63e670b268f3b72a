"""The closed list of operations that a program may use.

None has a shape that depends on values, and none raises because of a value. None changes its
arguments, draws on anything but its arguments, or reaches outside the process.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from veilmul_common.models import recurrent
from veilmul_common.models.faults import clamped

_ARITHMETIC = """
    add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Scalar mul.Tensor mul.Scalar div.Tensor
    div.Scalar neg abs sign exp expm1 log log1p sqrt rsqrt square reciprocal pow.Tensor_Scalar
    pow.Scalar sin cos erf floor ceil round maximum minimum clamp clamp_min clamp_max nan_to_num
    tanh sigmoid log_sigmoid relu relu6 gelu silu mish elu leaky_relu softplus hardtanh hardswish
    hardsigmoid glu prelu
"""
_LOGIC = """
    eq.Tensor eq.Scalar ne.Tensor ne.Scalar lt.Tensor lt.Scalar le.Tensor le.Scalar gt.Tensor
    gt.Scalar ge.Tensor ge.Scalar isnan isinf logical_not logical_and logical_or bitwise_not
    bitwise_and.Tensor bitwise_or.Tensor __and__.Tensor __or__.Tensor where.self where.Scalar
    where.ScalarSelf where.ScalarOther masked_fill.Scalar
"""
_REDUCTIONS = """
    sum sum.dim_IntList mean mean.dim amax amin max.dim min.dim argmax argmin any.dim all.dim cumsum
    var.correction std.correction var.dim std.dim logsumexp linalg_vector_norm softmax.int
    log_softmax.int layer_norm rms_norm group_norm _native_batch_norm_legit_no_training
    max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d
    bmm baddbmm scaled_dot_product_attention
"""
_LAYOUT = """
    reshape permute transpose.int unsqueeze squeeze squeeze.dim squeeze.dims expand expand_as
    flatten.using_ints unflatten.int slice.Tensor select.int cat stack unbind.int unfold clone alias
    repeat flip roll pad constant_pad_nd tril triu _to_copy type_as sym_size.int slice_scatter
    select_scatter copy zeros_like ones_like full_like new_zeros new_ones new_full
"""
FACTORIES = "arange arange.start arange.start_step zeros ones full scalar_tensor".split()
"""These take a device, which is the interpreter's to give."""

PLACING_KEYWORDS = ("device", "pin_memory", "layout", "memory_format")
"""A program does not say where or how a tensor is kept."""

_ON_SIZES = "add sub mul floordiv mod neg eq ne lt le gt ge".split()
SIZE_OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"size.{name}": getattr(operator, name) for name in _ON_SIZES},
    "size.min": min,
    "size.max": max,
}
"""On Python integers only."""


def aten(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return F.embedding(clamped(indices, len(weight)), weight)


def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.gather(dim, clamped(index, x.shape[dim]))


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.index_select(dim, clamped(index, x.shape[dim]))


def _masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    """Torch's own raises if the value does not fit the type, and so because of the data."""
    return torch.where(mask, value.to(x.dtype), x)


def _item(results: Any, index: Any) -> Any:
    if not isinstance(results, tuple | list) or type(index) is not int:
        raise TypeError("getitem takes a list and an integer")
    if not isinstance(results[index], Tensor):  # a nested list would hide tensors from the budget
        raise TypeError("getitem gives only tensors")
    return results[index]


def _require(holds: Any, *_: Any) -> None:
    if holds is not True:
        raise ValueError("the sizes are not ones that the model was exported for")


def _recurrent(function: Callable[..., Any]) -> Callable[..., Any]:
    """Never torch's own kernels, which crash the process on malformed lists of weights."""

    def run(
        x: Tensor, state: Any, weights: Any, biased: bool, layers: int, both: bool, first: bool
    ) -> Any:
        if x.is_meta:
            return recurrent.blank_results(x, state, weights, biased, layers, both, first)
        return function(x, state, weights, biased, layers, 0.0, False, both, first)

    return run


# These go through torch's public functions, where a remote weight can take them over. With each is
# the one argument that may be a weight.
_MULTIPLYING: dict[str, tuple[Callable[..., Any], int]] = {
    "linear": (F.linear, 1),
    "addmm": (torch.addmm, 2),
    "matmul": (torch.matmul, 1),
    "mm": (torch.mm, 1),
    "conv1d": (F.conv1d, 1),
    "conv1d.padding": (F.conv1d, 1),
    "conv2d": (F.conv2d, 1),
    "conv2d.padding": (F.conv2d, 1),
    "lstm": (_recurrent(recurrent.lstm), 2),
    "gru": (_recurrent(recurrent.gru), 2),
}
PARTING: dict[str, Callable[..., Any]] = {
    "split.Tensor": torch.split,
    "split_with_sizes": torch.split,
    "chunk": torch.chunk,
    "getitem": _item,
}
"""What these make of a weight is a weight."""

WEIGHT_PLACES = {op: place for op, (_, place) in _MULTIPLYING.items()} | dict.fromkeys(PARTING, 0)

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: aten(name) for name in (_ARITHMETIC + _LOGIC + _REDUCTIONS + _LAYOUT).split()},
    **{name: aten(name) for name in FACTORIES},
    **SIZE_OPERATORS,
    **{op: function for op, (function, _) in _MULTIPLYING.items()},
    **PARTING,
    "embedding": _embedding,
    "gather": _gather,
    "masked_fill.Tensor": _masked_fill,
    "index_select": _index_select,
    "require": _require,
}
