"""What an op's arguments must be, checked before torch sees them.

Torch converts freely (an integer can name a layout or a quantized type), and its kernels trust
sizes that a run on shapes lets through. Some then divide by zero or read out of bounds.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from veilmul_common.models.operations import FACTORIES, SIZE_OPERATORS, aten

Arguments = dict[str, Any]

_MOST_DIMENSIONS = 16
_LONGEST_LIST = 2 * _MOST_DIMENSIONS
_LARGEST_SIZE = 1 << 48
_LARGEST_WINDOW = 1 << 24

_RECURRENT = "Tensor[] weights, bool biased, int layers, bool both, bool first"
RECURRENT_SCHEMAS = {
    "lstm": f"(Tensor x, Tensor[] state, {_RECURRENT}) -> (Tensor, Tensor, Tensor)",
    "gru": f"(Tensor x, Tensor state, {_RECURRENT}) -> (Tensor, Tensor)",
}


def checked_arguments(op: str, args: list[Any], kwargs: Arguments) -> Arguments:
    """By name, with the defaults filled in."""
    if op in SIZE_OPERATORS:
        _need(not kwargs and all(map(_is_size, args)), "an operator on sizes takes only sizes")
    if op in SIZE_OPERATORS or op in ("getitem", "require"):
        return {}
    declared = _declared(op)
    places = [name for name, each in declared.items() if not each.kwarg_only]
    given = dict(zip(places, args, strict=False)) | kwargs
    is_each_once = len(given) == len(args) + len(kwargs) and given.keys() <= declared.keys()
    _need(is_each_once, f"{op} was given an argument that it does not take")
    for name, value in given.items():
        # A slice to the end has the largest integer there, and torch clamps it.
        is_open_end = op.startswith("slice") and name == "end" and type(value) is int
        is_short = (
            name in ("tensors", "weights", "split_sizes") or len(as_list(value)) <= _LONGEST_LIST
        )
        fits = is_open_end or (is_short and _fits(value, str(declared[name].real_type)))
        _need(fits, f"the {name} of {op} has the wrong type or is too large")
    named = {name: each.default_value for name, each in declared.items()} | given
    tensors = [x for value in given.values() for x in as_list(value) if isinstance(x, Tensor)]
    # From numbers alone torch would make a real tensor, and ops on that would run unbudgeted.
    _need(tensors or op in FACTORIES, f"{op} was given no tensor")
    _need(all(x.dim() <= _MOST_DIMENSIONS for x in tensors), "a tensor has too many dimensions")
    if rule := _RULES.get(op):
        _need(all(x.numel() for x in tensors), f"{op} was given an empty tensor")
        _need(rule(named), f"the arguments of {op} do not fit each other")
    return named


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _need(condition: object, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


@functools.cache
def _declared(op: str) -> dict[str, Any]:
    own = RECURRENT_SCHEMAS.get(op)
    schema = torch._C.parse_schema(op + own) if own else aten(op)._schema
    return {argument.name: argument for argument in schema.arguments}


def _is_size(value: object) -> bool:
    return isinstance(value, int) and abs(value) < _LARGEST_SIZE


def _fits(value: Any, kind: str) -> bool:
    outer, _, inner = kind.removesuffix("]").partition("[")
    match outer:
        case "Optional":
            return value is None or _fits(value, inner)
        case "List":
            return all(_fits(item, inner) for item in as_list(value))
        case "int":
            return _is_size(value)
        case "Tensor":  # arithmetic takes a number in a tensor's place
            return isinstance(value, Tensor | int | float)
        case "number" | "float":
            return isinstance(value, int | float)
    return type(value) is {"bool": bool, "str": str, "ScalarType": torch.dtype}.get(outer)


def _window_fits(axes: int, a: Arguments) -> bool:
    least = {"kernel_size": 1, "stride": 1, "dilation": 1, "groups": 1, "padding": 0}
    given = {name: as_list(a[name]) for name in least.keys() & a.keys()}
    return all(
        len(sizes) <= axes
        and all(isinstance(n, str) or least[name] <= n <= _LARGEST_WINDOW for n in sizes)
        for name, sizes in given.items()
    )


def _convolution_fits(axes: int, a: Arguments) -> bool:
    kernel = a["weight"].shape
    return (
        len(kernel) == 2 + axes and _have_shape(a, ["bias"], kernel[:1]) and _window_fits(axes, a)
    )


def _have_shape(a: Arguments, names: list[str], shape: torch.Size) -> bool:
    return all(a[name] is None or a[name].shape == shape for name in names)


def _batch_norm_fits(a: Arguments) -> bool:
    names = ["weight", "bias", "running_mean", "running_var"]
    return a["input"].dim() > 1 and _have_shape(a, names, a["input"].shape[1:2])


def _attention_fits(a: Arguments) -> bool:
    query, key, value = a["query"].shape, a["key"].shape, a["value"].shape
    if a["dropout_p"] or not len(query) == len(key) == len(value) > 1 or key[:-1] != value[:-1]:
        return False
    heads = (*key[:-3], query[-3]) if a["enable_gqa"] and not query[-3] % key[-3] else key[:-2]
    scores = (*torch.broadcast_shapes(query[:-2], heads), query[-2], key[-2])
    mask = () if a["attn_mask"] is None else a["attn_mask"].shape
    return torch.broadcast_shapes(scores, mask) == scores and query[-1] == key[-1]


def _recurrence_fits(a: Arguments) -> bool:
    """Exactly, so that nothing broadcasts and the results' shapes follow from the arguments'."""
    x, states, directions = a["x"], as_list(a["state"]), 1 + a["both"]
    count, batch = a["layers"] * directions, x.shape[not a["first"]]
    hidden, memory = states[0].shape[-1], states[-1].shape[-1]
    gates = memory * (2 + len(states))
    if x.dim() != 3 or not 0 < count <= len(a["weights"]) or not hidden * memory:
        return False
    wanted: list[tuple[int, ...]] = [(count, batch, n) for n in (hidden, memory)[: len(states)]]
    for index in range(count):
        inputs = x.shape[2] if index < directions else hidden * directions
        wanted += [(gates, inputs), (gates, hidden), *[(gates,)] * 2 * a["biased"]]
        wanted += [(hidden, memory)] * (hidden != memory)
    return [each.shape for each in (*states, *a["weights"])] == wanted


# None of these takes an empty tensor.
_RULES: dict[str, Callable[[Arguments], object]] = {
    **{
        op: rule
        for n in (1, 2)
        for op, rule in (
            (f"max_pool{n}d", functools.partial(_window_fits, n)),
            (f"avg_pool{n}d", functools.partial(_window_fits, n)),
            (f"adaptive_avg_pool{n}d", lambda a: min(as_list(a["output_size"])) > 0),
            (f"conv{n}d", functools.partial(_convolution_fits, n)),
            (f"conv{n}d.padding", functools.partial(_convolution_fits, n)),
        )
    },
    "group_norm": lambda a: a["num_groups"] > 0,
    "_native_batch_norm_legit_no_training": _batch_norm_fits,
    "scaled_dot_product_attention": _attention_fits,
    "lstm": lambda a: len(a["state"]) == 2 and _recurrence_fits(a),
    "gru": _recurrence_fits,
}
