"""Calls each op that a program may use with malformed arguments, in a child under a memory cap.

Run by test_fuzz.py as `fuzz_operations.py ROUNDS [--remote] [OP ...]`. With --remote, the weights
are on a real server. It prints each case that crashes, hangs, runs into the cap, raises a foreign
error or stops for only some data.
"""

import contextlib
import mmap
import os
import random
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil
import torch

from support.harness import listed_model
from veilmul_common import models_pb2 as pb
from veilmul_common.errors import VeilmulError
from veilmul_common.models.assembly import assemble, dtype_code
from veilmul_common.models.manifest import MANIFEST_VERSION
from veilmul_common.models.operations import OPERATIONS, WEIGHT_PLACES

MEMORY, CAP, SECONDS = 16 << 20, 512 << 20, 20
SIZES = [0, 0, 1, 1, 2, 3, 4, 17, 1000, 2**16, 2**20]
INTEGERS = [*SIZES, -1, -1, -2, -3, -9, 2**30, 2**31 - 1, 2**31, 2**32, 2**40, 2**47, 2**62]
INTEGERS += [2**63 - 1, -(2**31), -(2**47), -(2**63)]
REALS = [0.0, 0.5, -1.0, 1e-320, 1e30, 1e308, float("inf"), -float("inf"), float("nan")]
TEXTS = ["", "same", "valid", "reflect", "replicate", "circular", "constant", "tanh", "cpu"]
TYPES = [torch.float32, torch.float64, torch.int64, torch.int32, torch.bool]


class T(NamedTuple):
    """A tensor that the caller passes, so its values can vary."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    expanded: bool = False


class W(NamedTuple):
    """A weight."""

    name: str


def t(*shape, dtype=torch.float32):
    return T(shape, dtype)


def index(*shape):
    return T(shape, torch.int64)


WEIGHTS = {"dense": (3, 4), "flipped": (4, 3), "line": (4, 2, 3), "square": (4, 2, 3, 3)}
WEIGHTS |= {"gru": (12, 4), "lstm": (16, 4)}
X, IMAGE, HEADS, STATE = t(2, 3, 4), t(2, 4, 5, 6), t(2, 2, 3, 4), t(1, 3, 4)

# Calls that work, for the ops whose arguments would rarely fit each other by chance.
CALLS = {
    "_native_batch_norm_legit_no_training": [IMAGE, t(4), t(4), t(4), t(4), 0.1, 1e-5],
    "adaptive_avg_pool1d": [X, [2]],
    "adaptive_avg_pool2d": [IMAGE, [2, 3]],
    "addmm": [t(3), t(2, 4), W("flipped")],
    "avg_pool1d": [X, [2], [1], [1], False, True],
    "avg_pool2d": [IMAGE, [2, 2], [1, 1], [1, 1], False, True, None],
    "baddbmm": [t(2, 3, 3), X, t(2, 4, 3)],
    "bmm": [X, t(2, 4, 3)],
    "chunk": [W("lstm"), 2, 0],
    "clamp": [X, 0, 1],
    "constant_pad_nd": [X, [1, 1], 0.0],
    "conv1d": [t(2, 4, 5), W("line"), t(4), [1], [1], [1], 2],
    "conv1d.padding": [t(2, 4, 5), W("line"), t(4), [1], "same", [1], 2],
    "conv2d": [IMAGE, W("square"), t(4), [1, 1], [1, 1], [1, 1], 2],
    "conv2d.padding": [IMAGE, W("square"), t(4), [1, 1], "same", [1, 1], 2],
    "embedding": [t(5, 4), index(2, 3)],
    "expand": [t(1, 4), [3, 4]],
    "gather": [X, 1, index(2, 3, 4)],
    "getitem": [[X, X], 1],
    "glu": [X, 2],
    "group_norm": [IMAGE, 2, t(4), t(4), 1e-5],
    "gru": [X, STATE, [W("gru"), W("gru"), t(12), t(12)], True, 1, False, False],
    "index_select": [X, 1, index(2)],
    "layer_norm": [X, [4], t(4), t(4), 1e-5],
    "linear": [X, W("dense"), t(3)],
    "lstm": [X, [STATE, STATE], [W("lstm"), W("lstm"), t(16), t(16)], True, 1, False, False],
    "masked_fill.Tensor": [X, t(3, 4, dtype=torch.bool), t()],
    "matmul": [X, W("flipped")],
    "max_pool1d": [X, [2], [1], [1], [1], False],
    "max_pool2d": [IMAGE, [2, 2], [1, 1], [1, 1], [1, 1], False],
    "mm": [t(2, 4), W("flipped")],
    "pad": [X, [1, 1], "reflect", None],
    "permute": [X, [2, 0, 1]],
    "prelu": [X, t(3)],
    "repeat": [X, [1, 2, 1]],
    "require": [True],
    "reshape": [X, [6, -1]],
    "rms_norm": [X, [4], t(4), 1e-5],
    "scaled_dot_product_attention": [HEADS, HEADS, HEADS, t(3, 3), 0.0, False],
    "select_scatter": [X, t(2, 4), 1, 0],
    "slice_scatter": [X, t(2, 2, 4), 1, 0, 2, 1],
    "split.Tensor": [W("lstm"), 4, 0],
    "split_with_sizes": [W("lstm"), [4, 12], 0],
    "tril": [X, 0],
    "triu": [X, 0],
    "unflatten.int": [X, 2, [2, 2]],
}
PLAIN = {"Tensor": X, "List[Tensor]": [X, X], "int": 1, "List[int]": [1], "bool": False}
PLAIN |= {"number": 2, "float": 0.5}


def declared(op):
    packet, _, overload = op.partition(".")
    with contextlib.suppress(AttributeError):
        return getattr(getattr(torch.ops.aten, packet), overload or "default")._schema.arguments
    return []


def usual(argument, op):
    if argument.has_default_value():
        return argument.default_value
    if argument.name in ("mask", "condition") or re.match("bitwise|__", op):
        return X._replace(dtype=torch.bool)
    return PLAIN[re.sub(r"Optional\[(.*)\]", r"\1", str(argument.type))]


def odd_tensor(rng, like):
    shape = list(like.shape)
    match rng.randrange(7):
        case 0:
            return like._replace(dtype=rng.choice(TYPES))
        case 1:
            shape = [rng.choice(SIZES[:7]) for _ in range(rng.choice([0, 1, 2, 3, 4, 5, 70]))]
        case 2:
            shape.insert(rng.randint(0, len(shape)), rng.choice(SIZES))
        case 3:
            shape = [rng.choice([size, 0, 2**31 - 1]) for size in shape]
        case _:
            at = rng.randrange(len(shape) or 1)
            shape[at : at + 1] = [rng.choice(SIZES)]
    values = torch.Size(min(size, 2**20) for size in shape[:3]).numel() * max([1, *shape[3:]])
    return T(tuple(shape), like.dtype, values > 1000 or len(shape) > 5 or rng.random() < 0.2)


def odd(rng, value):
    if isinstance(value, W):
        value = T(WEIGHTS[value.name])
        if rng.random() < 0.5:
            return rng.choice([value, W(rng.choice(list(WEIGHTS)))])
    if value is None or rng.random() < 0.1:
        kinds = [INTEGERS, REALS, TEXTS, TYPES, [None, True, []], [t(), index(), X], [[0], [[1]]]]
        return rng.choice(rng.choice(kinds))
    if isinstance(value, T):
        return odd_tensor(rng, value)
    if isinstance(value, list):
        at = rng.randrange(len(value) or 1)
        item = odd(rng, value[at] if value else 0)
        changed = [*value[:at], item, *value[at + 1 :]]
        return rng.choice([changed, changed, [item] * len(value), [*value, item], value[1:]])
    if isinstance(value, bool):
        return not value
    return rng.choice(TEXTS if isinstance(value, str) else rng.choice([INTEGERS] * 3 + [REALS]))


def make_case(op, number, remote):
    rng, arguments = random.Random(f"{op} {number}"), declared(op)
    plain = [usual(each, op) for each in arguments if not each.kwarg_only and op not in CALLS]
    args, kwargs = list(CALLS.get(op) or plain or [2, 3][: 2 - (op == "size.neg")]), {}
    if not remote and rng.random() < 0.7:
        args = [T(WEIGHTS[each.name]) if isinstance(each, W) else each for each in args]
    keywords = [each for each in arguments if each.kwarg_only]
    for _ in range(rng.choice([1, 1, 2, 2, 3, 4]) if number else 0):
        at = rng.randrange(len(args))
        if keywords and rng.random() < 0.2:
            keyword = rng.choice(keywords)
            kwargs[keyword.name] = odd(rng, keyword.default_value)
        elif rng.random() < 0.3:  # equal arguments stay equal, so that they still fit each other
            old, new = args[at], odd(rng, args[at])
            args = [new if type(each) is type(old) and each == old else each for each in args]
        else:
            args[at] = odd(rng, args[at])
    return args, kwargs


def make_program(op, args, kwargs):
    """The op's tensors are inputs. Large ones are expanded from one value."""
    program, inputs, expansions = pb.Program(), [], []

    def value(content):
        match content:
            case T(shape, dtype, expanded):
                inputs.append(T((), dtype) if expanded else content)
                source = pb.Value(result=len(inputs) - 1)
                expansions.append([source, value(list(shape))])
                return pb.Value(result=100 + len(expansions) - 1)
            case W(name):
                return pb.Value(weight=name)
            case list():
                return pb.Value(list=pb.Value.List(items=[value(item) for item in content]))
            case torch.dtype():
                return pb.Value(dtype=dtype_code(content))
            case None:
                return pb.Value()
        return pb.Value(
            **{{bool: "flag", int: "integer", float: "real", str: "text"}[type(content)]: content}
        )

    def renumber(item):
        if item.HasField("result"):
            item.result += len(inputs) - 100
        for each in item.list.items:
            renumber(each)
        return item

    args, kwargs = [value(each) for each in args], {k: value(v) for k, v in kwargs.items()}
    for number, (shape, dtype, _) in enumerate(inputs):
        sizes = [pb.Program.Dimension(least=size, most=size) for size in shape]
        program.inputs.add(name=f"x{number}", dtype=dtype_code(dtype), shape=sizes, example=shape)
    for expansion in expansions:
        program.nodes.add(op="expand", args=expansion)
    program.nodes.add(
        op=op, args=map(renumber, args), kwargs={k: renumber(v) for k, v in kwargs.items()}
    )
    # Only a program that reaches its end comes to this last call.
    program.nodes.add(op="ones", args=[value([4])])
    last = pb.Value(result=len(inputs) + len(program.nodes) - 1)
    program.nodes.add(op="linear", args=[last, value(W("dense"))])
    program.outputs.add(value=last.result + 1)
    return program, inputs


def data(shape, dtype, kind):
    if kind == "zeros":
        return torch.zeros(shape, dtype=dtype)
    if dtype == torch.bool or kind == "plain":
        return torch.randint(1 + (dtype != torch.bool), 3, shape).sub(1).to(dtype)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    edges = [limits.min, limits.max, -1, 0, *(REALS[-3:] if dtype.is_floating_point else [])]
    return torch.tensor(edges, dtype=dtype)[torch.randint(len(edges), shape)].clone()


def outcome(work):
    try:
        work()
    except VeilmulError as error:
        assert not re.search("alloc|MemoryError", str(error)), f"it ran into the cap: {error}"
        return "finished" if re.search("outside 0 to|not finite", str(error)) else str(error)
    return "finished"


@contextlib.contextmanager
def result_sizes(op):
    """The budget holds only if a result is no larger on values than it was on shapes."""
    function, sizes = OPERATIONS[op], {True: 0, False: 0}

    def watched(*args, **kwargs):
        result = function(*args, **kwargs)
        results = result if isinstance(result, list | tuple) else [result]
        for y in results:
            if isinstance(y, torch.Tensor):
                sizes[y.is_meta] = max(sizes[y.is_meta], y.numel())
        return result

    with mock.patch.dict(OPERATIONS, {op: watched}):
        yield sizes


def try_case(op, number, weights, client):
    program, inputs = make_program(op, *make_case(op, number, bool(client)))
    manifest, built, ends = pb.Manifest(program=program), [], set()
    refusal = outcome(lambda: built.append(assemble(manifest, {}, weights, MEMORY)))
    for kind in ("zeros", "plain", "edges") if built else ():
        values = [data(shape, dtype, kind) for shape, dtype, _ in inputs]
        before = client.stats.calls if client else 0
        end = outcome(lambda values=values: built[0](*values))
        ends.add((end, client.stats.calls - before if client else 0))
    assert len(ends) < 2, f"where it stops depends on the data: {ends}"
    assert number or {end for end, _ in ends} == {"finished"}, f"a good call: {refusal} {ends}"
    assert not client or not client.closed, "the client was closed"


@contextlib.contextmanager
def weights_on_a_server():
    from support.harness import TappedServer
    from veilmul_common.models.sites import Site
    from veilmul_server.hosting.bundle import Bundle
    from veilmul_server.hosting.publish import _matrix_blobs

    program, _ = make_program("neg", [X], {})
    manifest, blobs = pb.Manifest(version=MANIFEST_VERSION, program=program), {}
    for number, (name, shape) in enumerate(WEIGHTS.items()):
        kind, groups = ("convolution", 2) if len(shape) > 2 else ("dense", 1)
        site = Site(torch.randn(shape), kind, name == "flipped", groups, names=[name])
        blobs[f"scales.{number}"], blobs[f"matrix.{number}"] = _matrix_blobs(manifest, [site])
    with tempfile.TemporaryDirectory() as models:
        Bundle(manifest.SerializeToString(), blobs, "test").write(Path(models, "m"), replace=False)
        with TappedServer(models=models) as host, host.connect(level=2) as client:
            model = listed_model(client, "m")
            model(torch.ones(X.shape))
            yield {name: model._stored[f"weight:{name}"] for name in WEIGHTS}, client


def work_through(cases, progress, remote):
    local = contextlib.nullcontext(({name: torch.ones(s) for name, s in WEIGHTS.items()}, None))
    faults = 0
    with weights_on_a_server() if remote else local as (weights, client):
        cap = psutil.Process().memory_info().data + CAP * (1 + remote)
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        for place in range(progress[0], len(cases)):
            progress[0] = place
            signal.alarm(SECONDS)
            try:
                with result_sizes(cases[place][0]) as sizes:
                    try_case(*cases[place], weights, client)
                assert sizes[False] <= sizes[True], f"larger than on shapes: {sizes}"
            except Exception as error:
                faults += report(cases[place], remote, f"{error!r:.400}")
    return faults


def report(case, remote, fault):
    print(*case, *make_case(*case, remote), "->", fault, flush=True)
    return 1


def main(rounds, *names):
    remote = "--remote" in names
    ops = [name for name in names if name in OPERATIONS] or (
        WEIGHT_PLACES if remote else OPERATIONS
    )
    cases = [(op, n) for op in ops for n in range(int(rounds) * (4 if op in CALLS else 1))]
    progress, faults = memoryview(mmap.mmap(-1, 8)).cast("q"), 0
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.ones(1, device="meta").neg()  # its imports are slow, so every child inherits them
    while progress[0] < len(cases):
        if not (child := os.fork()):
            try:
                os._exit(bool(work_through(cases, progress, remote)))
            finally:
                traceback.print_exc()
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status >= 0:
            return faults + status
        faults += report(cases[progress[0]], remote, signal.Signals(-status).name)
        progress[0] += 1
    return faults


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
