"""Adding up a program's memory and work in a run on shapes, and stopping one that asks too much."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from veilmul_common.models.arguments import Arguments, as_list
from veilmul_common.sizes import size_text

_TENSOR_BYTES = 1024  # what a tensor takes besides its values
_MOST_STEPS = 1 << 20  # tensors passed and made, which is the time spent in Python
_MOST_PIECES = 1 << 16
_WORK_PER_BYTE = 1024  # multiplications and bytes touched, for each byte of the memory limit

# The names of the two factors. The second may be a weight.
_FACTORS = {
    "linear": ("input", "weight"),
    "matmul": ("self", "other"),
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}


class StackedMatrix(NamedTuple):
    """The matrix that a weight is some rows of."""

    number: int
    outputs: int


class _Cost(NamedTuple):
    """What an op takes that its arguments and results do not show."""

    values: int = 0
    work: int = 0
    steps: int = 0


class _Product(NamedTuple):
    """A product with a whole matrix, which is kept until all its rows have been asked for."""

    x: Tensor
    nbytes: int
    given: dict[tuple[int, int], int]


class RunBudget:
    """The memory and work that a program has taken so far, and the limits on both."""

    def __init__(self, memory: int, *, keeps_all: bool) -> None:
        self._memory = memory
        self._keeps_all = keeps_all  # as autograd does
        self._sizes: dict[int, int] = {}
        self._matrices: dict[int, StackedMatrix] = {}
        self._products: dict[StackedMatrix, _Product] = {}
        self._live = self._work = self._steps = 0

    def add_weight(self, blank: Tensor, matrix: StackedMatrix) -> None:
        self._matrices[_storage(blank)] = matrix

    def spend(self, number: int, op: str, named: Arguments, call: Callable[[], Any]) -> Any:
        """Make the call, on blanks, and count what it would take on values."""
        pieces = _pieces(op, named)
        self._add(_Cost(values=pieces * _TENSOR_BYTES // 8, steps=pieces))
        if pieces > _MOST_PIECES:
            raise ValueError(f"{op} would make {pieces:,} tensors")
        result = call()
        made = _tensors(as_list(result))
        read = _tensors(item for value in named.values() for item in as_list(value))
        # What is cut from a weight has no values here.
        is_weight = any(self._matrix(y) for y in made)
        self._sizes[number] = len(made) * _TENSOR_BYTES if is_weight else sum(map(_nbytes, made))
        self._live += self._sizes[number]
        self._work += self._sizes[number] + sum(_nbytes(x) for x in read if not self._matrix(x))
        self._steps += 1 + len(read)
        self._add(self._hidden_cost(op, named, made))
        return result

    def release(self, numbers: list[int]) -> None:
        if not self._keeps_all:
            self._live -= sum(self._sizes.pop(number, 0) for number in numbers)

    def _add(self, cost: _Cost) -> None:
        self._work += cost.work
        self._steps += cost.steps
        if (needed := self._live + 4 * cost.values) > self._memory:
            raise ValueError(f"it would need {size_text(needed)}, more than memory= allows")
        if self._work > _WORK_PER_BYTE * self._memory:
            raise ValueError("it would compute more than memory= allows")
        if self._steps > _MOST_STEPS:
            raise ValueError(f"it would take more than {_MOST_STEPS:,} steps")

    def _matrix(self, x: Tensor) -> StackedMatrix | None:
        return self._matrices.get(_storage(x))

    def _hidden_cost(self, op: str, a: Arguments, made: list[Tensor]) -> _Cost:
        if op in _FACTORS:
            left, right = (a[name] for name in _FACTORS[op])
            return self._product_cost(left, right, made[0])
        if op in ("lstm", "gru"):
            return self._recurrence_cost(a)
        if op.startswith("conv"):
            return _convolution_cost(a, made[0], is_remote=bool(self._matrix(a["weight"])))
        if op == "scaled_dot_product_attention":
            scores = _count(made[0].shape[:-1]) * a["key"].shape[-2]
            width = a["key"].shape[-1] + a["value"].shape[-1]
            return _Cost(scores + scores // a["query"].shape[-2] * width, scores * width)
        if op.startswith("adaptive"):
            return _Cost(work=_count(map(max, a["self"].shape, made[0].shape)))
        if "pool" in op:
            window = as_list(a["kernel_size"])
            window *= 2 if op.endswith("2d") and len(window) == 1 else 1
            return _Cost(work=4 * made[0].numel() * _count(window))
        return _Cost()

    def _product_cost(self, left: Tensor, right: Tensor, y: Tensor) -> _Cost:
        if matrix := self._matrix(right):
            rows = _count(left.shape[:-1])
            self._keep_product(matrix, left, right, y.shape[-1])
            return _Cost(work=4 * rows * (matrix.outputs + left.shape[-1]))
        # Factors are copied once they are broadcast.
        batch = _count(torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]))
        copied = _count(left.shape[-2:]) + _count(right.shape[-2:]) if right.dim() > 2 else 0
        return _Cost(batch * copied, _count(y.shape) * max(1, left.shape[-1]))

    def _keep_product(self, matrix: StackedMatrix, x: Tensor, weight: Tensor, outputs: int) -> None:
        if outputs == matrix.outputs:
            return
        part = _storage(weight), int(weight.storage_offset())
        product = self._products.pop(matrix, None)
        self._live -= product.nbytes if product else 0
        if not product or product.x is not x or part in product.given:
            nbytes = 2 * _nbytes(x) + _count(x.shape[:-1]) * matrix.outputs * x.element_size()
            product = _Product(x, nbytes, {})
        product.given[part] = outputs
        self._add(_Cost(product.nbytes // 4))
        if sum(product.given.values()) < matrix.outputs:
            self._products[matrix] = product
            self._live += product.nbytes

    def _recurrence_cost(self, a: Arguments) -> _Cost:
        rows, length = _count(a["x"].shape[:2]), a["x"].shape[a["first"]]
        widths, work = [], 0
        for weight in (each for each in a["weights"] if each.dim() == 2):
            matrix = self._matrix(weight)
            widths.append(matrix.outputs if matrix else len(weight))
            work += rows * (4 * (widths[-1] + weight.shape[1]) if matrix else weight.numel())
            if matrix and matrix.outputs > len(weight):  # its product may be kept for good
                self._live += 4 * rows * (matrix.outputs + 2 * weight.shape[1])
        values = 2 * rows * max(widths) + length * _TENSOR_BYTES // 4
        return _Cost(values, work, length * len(widths))


def _convolution_cost(a: Arguments, y: Tensor, *, is_remote: bool) -> _Cost:
    x, kernel = a["input"], a["weight"].shape
    axes = len(kernel) - 2
    dilation = as_list(a["dilation"]) * axes
    reach = [d * (k - 1) for d, k in zip(dilation, kernel[2:], strict=False)]
    same = {"same": reach, "valid": [0] * axes}.get(str(a["padding"]))
    margins = same or [2 * side for side in as_list(a["padding"]) * axes]
    padded = _count(x.shape[:-axes]) * _count(map(sum, zip(x.shape[-axes:], margins, strict=False)))
    patches = y.numel() // kernel[0] * _count(kernel[1:])  # of one group
    if is_remote:
        return _Cost(padded, 4 * padded + patches * a["groups"])
    return _Cost(padded + patches, 4 * padded + patches * kernel[0])


def _pieces(op: str, a: Arguments) -> int:
    """How many tensors an op returns, where even blanks of them could be too many."""
    match op:
        case "unbind.int":
            return a["self"].shape[a["dim"]]
        case "split.Tensor":
            return a["self"].shape[a["dim"]] // max(1, a["split_size"])
        case "split_with_sizes":
            return len(as_list(a["split_sizes"]))
        case "chunk":
            return max(0, a["chunks"])
    return 0


def _storage(x: Tensor) -> int:
    """The same for a weight and all that is cut from it."""
    return x.untyped_storage()._cdata


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


def _count(shape: Iterable[int]) -> int:
    """Kernels loop over the other axes of an empty tensor, so those count."""
    return math.prod(max(1, size) for size in shape)


def _nbytes(x: Tensor) -> int:
    return _TENSOR_BYTES + _count(x.shape) * x.element_size()
