"""A program's inputs and outputs, as its caller sees them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from veilmul_common import models_pb2 as pb
from veilmul_common.errors import InputError
from veilmul_common.models.manifest import DTYPES, require


class Outputs(dict[str, Tensor]):
    """Named outputs, which can also be read as attributes."""

    def __getattr__(self, name: str) -> Tensor:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Signature:
    """The names, types and shapes that a program takes, and the form of what it returns."""

    def __init__(self, program: pb.Program) -> None:
        self._inputs = list(program.inputs)
        self._output_names = [output.name for output in program.outputs]
        self._returns_tuple = program.returns_tuple
        for each in self._inputs:
            is_plain = each.name.isidentifier() and all(d.symbol.isprintable() for d in each.shape)
            require(is_plain and each.dtype in DTYPES, "an input has a bad name or type")
        self.names = [each.name for each in self._inputs]
        self.dtypes: list[torch.dtype] = [getattr(torch, DTYPES[x.dtype]) for x in self._inputs]
        self.example_shapes = tuple(tuple(each.example) for each in self._inputs)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        names = self.names
        given = dict(zip(names, args, strict=False))
        if len(args) + len(kwargs) != len(names) or given.keys() | kwargs.keys() != set(names):
            raise InputError(f"the model takes ({self})")
        given |= kwargs
        sizes: dict[str, int] = {}
        return [
            _checked(given[each.name], each, dtype, sizes)
            for each, dtype in zip(self._inputs, self.dtypes, strict=True)
        ]

    def result(self, outputs: list[Tensor]) -> Any:
        if all(self._output_names):
            return Outputs(zip(self._output_names, outputs, strict=True))
        return tuple(outputs) if self._returns_tuple else outputs[0]

    def __str__(self) -> str:
        return ", ".join(f"{x.name}: {DTYPES[x.dtype]}{_shape_text(x)}" for x in self._inputs)


def _checked(
    value: Any, expected: pb.Program.Input, dtype: torch.dtype, sizes: dict[str, int]
) -> Tensor:
    wanted = f"{expected.name} must be {DTYPES[expected.dtype]}{_shape_text(expected)}"
    try:
        x = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{wanted}, got {type(value).__name__}") from None
    fits = x.dim() == len(expected.shape) and all(
        dimension.least <= size <= dimension.most
        and (not dimension.symbol or sizes.setdefault(dimension.symbol, size) == size)
        for size, dimension in zip(x.shape, expected.shape, strict=True)
    )
    if not fits or x.is_complex() or (x.is_floating_point() and not dtype.is_floating_point):
        raise InputError(f"{wanted}, got {str(x.dtype).removeprefix('torch.')}{list(x.shape)}")
    return x.to(dtype)


def _shape_text(expected: pb.Program.Input) -> str:
    def text(dimension: pb.Program.Dimension) -> str:
        if dimension.least == dimension.most:
            return str(dimension.most)
        low = f"{dimension.least} ≤ " if dimension.least > 1 else ""
        return low + dimension.symbol + (f" ≤ {dimension.most}" if dimension.most < 2**31 else "")

    return f"[{', '.join(map(text, expected.shape))}]"
