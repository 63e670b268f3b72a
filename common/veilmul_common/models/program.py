"""Interpreting a program: a graph over a closed list of ops, which may come from an adversary."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from veilmul_common import models_pb2 as pb
from veilmul_common.errors import InputError, VeilmulError
from veilmul_common.models.arguments import checked_arguments
from veilmul_common.models.budget import RunBudget, StackedMatrix
from veilmul_common.models.faults import deferred_errors
from veilmul_common.models.manifest import DTYPES, UnsafeModelError, require
from veilmul_common.models.operations import (
    FACTORIES,
    OPERATIONS,
    PARTING,
    PLACING_KEYWORDS,
    WEIGHT_PLACES,
)
from veilmul_common.models.signature import Signature

_MOST_NODES = 100_000
_SHAPES_REMEMBERED = 256

_Argument = Callable[[list[Any], Mapping[str, Tensor]], Any]


class _Node(NamedTuple):
    op: str
    args: list[_Argument]
    kwargs: dict[str, _Argument]
    last_reader_of: list[int]


class Program(nn.Module):
    """A hosted model. Call it with the inputs that `signature` lists."""

    def __init__(
        self,
        program: pb.Program,
        tensors: dict[str, Tensor],
        weights: dict[str, Tensor],
        matrices: dict[str, StackedMatrix],
        memory: int,
    ) -> None:
        super().__init__()
        self.eval()
        self.signature = Signature(program)
        self._matrices, self._memory = matrices, memory
        self._stored = {f"tensor:{name}": value for name, value in tensors.items()}
        self._stored |= {f"weight:{name}": value for name, value in weights.items()}
        self._device = next((value.device for value in self._stored.values()), torch.device("cpu"))
        self._outputs = [output.value for output in program.outputs]
        self._nodes = self._compile(program)
        _require_weights_only_multiply(program)
        self._rehearsed: set[object] = set()
        try:
            self._rehearse(self.signature.example_shapes, False)
        except InputError as error:
            raise UnsafeModelError(f"the model is refused: {error}") from None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = [x.to(self._device) for x in self.signature.bind(args, kwargs)]
        records = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        self._rehearse(tuple(tuple(x.shape) for x in inputs), records)
        with deferred_errors():
            try:
                return self.signature.result(self._run(inputs, self._stored, self._device))
            except (VeilmulError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # torch raises many kinds
                # Some bad constants, such as one too large for its type, pass a run on shapes.
                raise UnsafeModelError(f"the model's program failed: {error!r:.300}") from None

    def extra_repr(self) -> str:
        return str(self.signature)

    def _compile(self, program: pb.Program) -> list[_Node]:
        require(len(program.nodes) <= _MOST_NODES, "its program is too long")
        nodes: list[_Node] = []
        last_reader: dict[int, _Node] = {}
        for number, node in enumerate(program.nodes, len(program.inputs)):
            require(node.op in OPERATIONS, f"its program uses the unknown op {node.op[:60]!r}")
            places = {"out", *PLACING_KEYWORDS} & set(node.kwargs)
            require(not places, "an op names its own output, device or layout")
            read = [number]  # a result that nothing reads is dropped at once
            args = [self._argument(value, number, read) for value in node.args]
            kwargs = {
                name: self._argument(value, number, read) for name, value in node.kwargs.items()
            }
            nodes.append(_Node(node.op, args, kwargs, []))
            last_reader |= dict.fromkeys(read, nodes[-1])
        count = len(program.inputs) + len(nodes)
        require(self._outputs and max(self._outputs) < count, "an output does not exist")
        for number in last_reader.keys() - set(self._outputs):
            last_reader[number].last_reader_of.append(number)
        return nodes

    def _argument(self, value: pb.Value, before: int, read: list[int]) -> _Argument:
        kind = value.WhichOneof("kind")
        content = getattr(value, kind) if kind else None
        if kind == "result":
            require(value.result < before, "an op reads a result that comes after it")
            read.append(number := value.result)
            return lambda values, _: values[number]
        if kind in ("tensor", "weight"):
            key = f"{kind}:{content}"
            require(key in self._stored, "an op reads a tensor that does not exist")
            return lambda _, stored: stored[key]
        if kind == "list":
            items = [self._argument(item, before, read) for item in value.list.items]
            return lambda values, stored: [item(values, stored) for item in items]
        if kind == "dtype":
            require(value.dtype in DTYPES, "an op names an unknown type")
            content = getattr(torch, DTYPES[value.dtype])
        return lambda _, __: content

    def _run(
        self,
        inputs: Sequence[Tensor],
        stored: Mapping[str, Tensor],
        device: torch.device,
        budget: RunBudget | None = None,
    ) -> list[Any]:
        values: list[Any] = list(inputs)
        for node in self._nodes:
            args = [argument(values, stored) for argument in node.args]
            kwargs = {name: argument(values, stored) for name, argument in node.kwargs.items()}
            place = {"device": device} if node.op in FACTORIES else {}
            call = functools.partial(OPERATIONS[node.op], *args, **kwargs, **place)
            if budget:
                named = checked_arguments(node.op, args, kwargs)
                values.append(budget.spend(len(values), node.op, named, call))
                budget.release(node.last_reader_of)
            else:
                values.append(_trimmed(call()))
            for number in node.last_reader_of:
                values[number] = None
        return [values[number] for number in self._outputs]

    def _rehearse(self, shapes: tuple[tuple[int, ...], ...], keeps_all: bool) -> None:
        """With no values, so whatever fails here fails for all inputs, and before any call."""
        if (shapes, keeps_all) in self._rehearsed:
            return
        stored = {key: _blank(value.shape, value.dtype) for key, value in self._stored.items()}
        budget = RunBudget(self._memory, keeps_all=keeps_all)
        for name, matrix in self._matrices.items():
            budget.add_weight(stored[f"weight:{name}"], matrix)
        try:
            inputs = list(map(_blank, shapes, self.signature.dtypes))
            outputs = self._run(inputs, stored, torch.device("meta"), budget)
            if not all(isinstance(y, Tensor) for y in outputs):
                raise TypeError("an output is not a tensor")
        except Exception as error:  # torch raises many kinds
            reason = "".join(filter(str.isprintable, str(error)[:300]))
            raise InputError(
                f"it cannot run on inputs of shapes {list(shapes)}: {reason}"
            ) from None
        if len(self._rehearsed) >= _SHAPES_REMEMBERED:
            self._rehearsed.clear()
        self._rehearsed.add((shapes, keeps_all))


def _require_weights_only_multiply(program: pb.Program) -> None:
    parts: set[int] = set()  # results that are weights

    def is_weight(value: pb.Value) -> bool:
        is_part = value.HasField("result") and value.result in parts
        return is_part or value.HasField("weight") or any(map(is_weight, value.list.items))

    for number, node in enumerate(program.nodes, len(program.inputs)):
        places = {place for place, value in enumerate(node.args) if is_weight(value)}
        is_fine = places <= {WEIGHT_PLACES.get(node.op)} and not any(
            map(is_weight, node.kwargs.values())
        )
        require(is_fine, f"{node.op} reads a weight, but does not multiply by it")
        if places and node.op in PARTING:
            parts.add(number)
    require(parts.isdisjoint(output.value for output in program.outputs), "an output is a weight")


def _trimmed(result: Any) -> Any:
    """A small view would keep a large tensor alive after the budget has let it go."""
    is_sliver = type(result) is Tensor and result.untyped_storage().nbytes() > 2 * result.nbytes
    return result.clone() if is_sliver else result


def _blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
