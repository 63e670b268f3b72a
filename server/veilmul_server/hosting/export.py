"""Turning a torch module into a program."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from veilmul_common import models_pb2 as pb
from veilmul_common.errors import InputError
from veilmul_common.models.assembly import dtype_code
from veilmul_common.models.operations import OPERATIONS, PLACING_KEYWORDS
from veilmul_common.models.sites import Site
from veilmul_server.hosting.recurrence import KeepRecurrence
from veilmul_server.hosting.uses import multiplying_uses, op_name
from veilmul_server.plugins import TorchModel

# The interpreter's results may be laid out otherwise than the module's, so nothing relies on views.
_RENAMED = {
    "view": "reshape",
    "_unsafe_view": "reshape",
    "detach": "alias",
    "_assert_scalar": "require",
}
_UNBOUNDED = 2**31


class Exported(NamedTuple):
    """A module as a program, with the tensors that the client keeps and the stacks of weights."""

    program: pb.Program
    tensors: dict[str, Tensor]
    stacks: list[list[Site]]


def export(model: TorchModel) -> Exported:
    shapes = {
        name: dict.fromkeys(model.dynamic.get(name, ()), torch.export.Dim.DYNAMIC)
        for name in model.example
    }
    try:
        with warnings.catch_warnings(action="ignore"), KeepRecurrence():
            traced = torch.export.export(
                model.module, (), dict(model.example), dynamic_shapes=shapes
            )
            traced = traced.run_decompositions({})  # only removes in-place ops
    except Exception as error:  # whatever the module's own code raises
        raise InputError(f"torch.export cannot trace the model: {error}") from None
    return _Translation(model, traced).result()


class _Translation:
    def __init__(self, model: TorchModel, traced: torch.export.ExportedProgram) -> None:
        self._model, self._traced = model, traced
        self._program = pb.Program()
        self._numbers: dict[Node, int] = {}
        self._stored: dict[Node, tuple[str, Tensor]] = {}
        self._tensors: dict[str, Tensor] = {}
        self._sites: dict[Node, Site] = {}
        self._remote_uses: set[tuple[Node, Node]] = set()

    def result(self) -> Exported:
        signature, nodes = self._traced.graph_signature, list(self._traced.graph.nodes)
        if any(spec.kind != OutputKind.USER_OUTPUT for spec in signature.output_specs):
            raise InputError("the model changes its inputs or buffers as it runs")
        values = self._traced.state_dict | self._traced.constants
        names = iter(self._model.example)
        for node, spec in zip(nodes, signature.input_specs, strict=False):
            if spec.kind == InputKind.USER_INPUT:
                self._add_input(node, next(names))
            else:
                self._add_stored(node, str(spec.target), values[str(spec.target)])
        for node in nodes:
            if node.op == "call_function" and op_name(node) != "_assert_tensor_metadata":
                self._add_node(node)
        self._add_outputs(nodes[-1].args[0])
        return Exported(self._program, self._tensors, self._stacks())

    def _add_input(self, node: Node, name: str) -> None:
        example = self._model.example[name]
        entry = self._program.inputs.add(
            name=name, dtype=dtype_code(example.dtype), example=example.shape
        )
        for axis, size in enumerate(node.meta["val"].shape):
            if isinstance(size, int):
                entry.shape.add(least=size, most=size)
                continue
            known = self._traced.range_constraints[size.node.expr]
            least = int(known.lower) if known.lower > 2 else 1  # export assumes 2 of every size
            symbol = self._model.dynamic[name][axis]
            entry.shape.add(least=least, most=int(min(known.upper, _UNBOUNDED)), symbol=symbol)
        self._numbers[node] = len(self._numbers)

    def _add_stored(self, node: Node, name: str, value: Any) -> None:
        self._stored[node] = name, value.detach()
        site, users = multiplying_uses(node, value)
        if site:
            site.names.append(name)
            self._sites[node] = site
            self._remote_uses |= {(node, user) for user in users}

    def _add_node(self, node: Node) -> None:
        op = _RENAMED.get(op_name(node), op_name(node))
        if op not in OPERATIONS:
            raise InputError(f"the model uses {op}, which is not among the ops of docs/plugins.md")
        args = node.args[:1] if op == "require" else node.args
        kwargs = {
            k: self._value(v, node) for k, v in node.kwargs.items() if k not in PLACING_KEYWORDS
        }
        self._program.nodes.add(op=op, args=[self._value(arg, node) for arg in args], kwargs=kwargs)
        self._numbers[node] = len(self._numbers)

    def _value(self, value: Any, user: Node) -> pb.Value:
        match value:
            case Node() if (value, user) in self._remote_uses:
                return pb.Value(weight=self._stored[value][0])
            case Node() if value in self._stored:
                name, self._tensors[name] = self._stored[value]
                return pb.Value(tensor=name)
            case Node():
                return pb.Value(result=self._numbers[value])
            case list() | tuple():
                return pb.Value(list=pb.Value.List(items=[self._value(v, user) for v in value]))
            case torch.dtype():
                return pb.Value(dtype=dtype_code(value))
            case None:
                return pb.Value()
        fields = {bool: "flag", int: "integer", float: "real", str: "text"}
        if type(value) not in fields:
            raise InputError(f"{op_name(user)} has an argument that a program cannot hold: {value}")
        return pb.Value(**{fields[type(value)]: value})

    def _add_outputs(self, results: list[Any]) -> None:
        shape = self._traced.call_spec.out_spec.unflatten(list(range(len(results))))
        named = dict(shape) if isinstance(shape, Mapping) else {}
        flat = list(named.values() or (shape if isinstance(shape, tuple | list) else [shape]))
        if flat != list(range(len(results))) or not all(r in self._numbers for r in results):
            raise InputError("the model must return a tensor, or a flat tuple or dict of tensors")
        self._program.returns_tuple = isinstance(shape, tuple | list)
        for name, result in zip(named or [""] * len(results), results, strict=True):
            self._program.outputs.add(name=name, value=self._numbers[result])

    def _stacks(self) -> list[list[Site]]:
        """Weights whose one use reads the same input go as one matrix."""
        stacks: defaultdict[object, list[Site]] = defaultdict(list)
        for node, site in self._sites.items():
            (user, *others) = node.users
            alone = not others and op_name(user) == "linear"
            stacks[user.args[0] if alone else site].append(site)
        return list(stacks.values())
