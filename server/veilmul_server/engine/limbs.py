"""Exact products on one device, from products of small signed limbs."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
import psutil
import torch
from torch import Tensor

from veilmul_common.arrays import Bytes, Words
from veilmul_common.protocol.geometry import Geometry
from veilmul_common.protocol.params import WIDE_BYTES
from veilmul_common.sizes import round_up
from veilmul_server.engine import Operand, wide
from veilmul_server.engine.patches import Patches

_ALIGN = 16  # CUDA's int8 product needs widths divisible by 8, and is faster with 16
_CUDA_LEAST_ROWS = 32  # it also needs more than 16 rows
# Up to four limb products of 2^14 each add up in an int32 that must not wrap. Higher digits may:
# the word has no room for their top bits.
_SLAB_COLUMNS = 32_752
_WIDE_SLAB_COLUMNS = 18_720  # in a wide word, that holds for up to seven
_LOAD_VALUES = 1 << 22
_FLOAT_BLOCK_VALUES = 1 << 21
_TINY_PRODUCT = 1 << 18  # multiplications that NumPy does sooner than limbs could be launched

# Requests are read where gRPC put them, and never written.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


@dataclass(frozen=True)
class LimbProduct:
    """A way to get the exact `a @ b.T` of two matrices of limbs."""

    name: str
    dtype: torch.dtype
    multiply: Callable[[Tensor, Tensor], Tensor]


def _float64_product(a: Tensor, b: Tensor) -> Tensor:
    wide = a.double()
    blocks = b.split(max(1, _FLOAT_BLOCK_VALUES // b.shape[1]))
    return torch.cat([wide @ block.double().T for block in blocks], dim=1).long()


INT8 = LimbProduct("int8", torch.int8, lambda a, b: torch._int_mm(a, b.T))
FLOAT64 = LimbProduct("float64", torch.int16, _float64_product)


@dataclass(frozen=True)
class Limbs:
    """A matrix as slabs of columns, each of shape (limbs, padded outputs, padded columns)."""

    slabs: list[Tensor]
    row_sums: Tensor
    whole: Words | None  # a small matrix, also kept on the host

    @property
    def nbytes(self) -> int:
        return sum(slab.nbytes for slab in self.slabs) + getattr(self.whole, "nbytes", 0)

    def around(self, start: int, stop: int) -> tuple["Limbs", slice]:
        """An aligned run of rows that holds those from `start` to `stop`, and where they are."""
        rows = slice(start - start % _ALIGN, _aligned(stop))
        part = Limbs([slab[:, rows] for slab in self.slabs], self.row_sums[rows], None)
        return part, slice(start - rows.start, stop - rows.start)


class LimbEngine:
    """The engine that computes on one torch device, from products of small limbs."""

    def __init__(self, device: torch.device, product: LimbProduct, least_rows: int = 0) -> None:
        self.name = product.name
        self._device = device
        self._product = product
        self._bits = 8 * product.dtype.itemsize
        self._half = 1 << (self._bits - 1)
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            self.device_name, self.memory = str(properties.name), int(properties.total_memory)
            least_rows = _CUDA_LEAST_ROWS
        else:
            self.device_name, self.memory = "CPU", int(psutil.virtual_memory().total)
        self._least_rows = least_rows

    def load(self, matrix: Bytes) -> Limbs:
        outputs, inputs, width = matrix.shape
        step = max(1, _LOAD_VALUES // inputs)
        blocks = [slice(start, min(start + step, outputs)) for start in range(0, outputs, step)]
        if width == WIDE_BYTES:
            return self._load_wide(matrix, blocks)
        count = 1
        for block in blocks:
            if count < 64 // self._bits:
                extremes = self._integers(matrix[block]).aminmax()
                count = max(count, *(self._limbs_needed(int(value)) for value in extremes))
        slabs = self._blank_slabs(count, outputs, inputs, _SLAB_COLUMNS)
        row_sums = torch.empty(outputs, dtype=torch.int64, device=self._device)
        for block in blocks:
            integers = self._integers(matrix[block])
            row_sums[block] = integers.sum(dim=1)
            # Adding half of each limb's range, then flipping its top bit, gives signed digits.
            digits = (integers + self._offset(count)).unsqueeze(-1).view(self._product.dtype)
            self._store(digits[..., :count].permute(2, 0, 1), slabs, block)
        tiny = outputs * inputs <= _TINY_PRODUCT
        whole = self._integers(matrix).cpu().numpy().view(np.uint64) if tiny else None
        return Limbs(slabs, row_sums, whole)

    def multiply(self, operand: Operand, values: Bytes, reply_bytes: int) -> Bytes:
        matrix, (rows, inputs, width) = cast(Limbs, operand), values.shape
        top = slice(width - reply_bytes, width)
        if matrix.whole is not None and rows * matrix.whole.size <= _TINY_PRODUCT:
            wide = np.zeros((rows, inputs, 8), np.uint8)
            wide[:, :, :width] = values
            product = np.einsum("tj,ij->ti", wide.view(np.uint64)[:, :, 0], matrix.whole)
            return np.ascontiguousarray(product[:, :, None].view(np.uint8)[:, :, top])
        on_device = torch.from_numpy(values).to(self._device)
        if width == WIDE_BYTES:
            return _on_host(self._wide_words(matrix, on_device)[:, :, top])
        return _on_host(self.words(matrix, on_device).unsqueeze(-1).view(torch.uint8)[:, :, top])

    def convolve(
        self, operand: Operand, values: Bytes, geometry: Geometry, reply_bytes: int, first: int = 0
    ) -> Bytes:
        """The operand may hold only some of the kernel's rows, from row `first` on."""
        matrix, (samples, _, width) = cast(Limbs, operand), values.shape
        outputs, in_group = len(matrix.row_sums), geometry.out_channels // geometry.groups
        patches = Patches(torch.from_numpy(values).to(self._device), geometry)
        words = torch.empty(patches.count, outputs, dtype=torch.int64, device=self._device)
        for group in range(first // in_group, (first + outputs - 1) // in_group + 1):
            start = max(group * in_group - first, 0)
            stop = min((group + 1) * in_group - first, outputs)
            part, wanted = matrix.around(start, stop)
            for block in patches.blocks:
                words[block, start:stop] = self.words(part, patches.read(group, block))[:, wanted]
        by_channel = words.view(samples, -1, outputs).transpose(1, 2).flatten()
        raw = by_channel.view(torch.uint8).view(samples, -1, 8)
        return _on_host(raw[:, :, width - reply_bytes : width])

    def words(self, matrix: Limbs, values: Tensor) -> Tensor:
        """`values @ matrix.T` in int64, right in as many low bytes as the values have."""
        rows, inputs, width = values.shape
        if self._bits > 8:  # a copy, which also aligns them
            even = values.new_zeros(rows, inputs, width + width % 2)
            even[:, :, :width] = values
            values = even
        digits = values.view(self._product.dtype).permute(2, 0, 1)
        count, outputs = len(digits), len(matrix.row_sums)
        # Flipping a digit's top bit takes half its range off it, with no carry. This puts it back.
        words = (matrix.row_sums * self._offset(count)).repeat(rows, 1)
        for index, slab in enumerate(matrix.slabs):
            columns = digits[:, :, index * _SLAB_COLUMNS : (index + 1) * _SLAB_COLUMNS]
            for place, sums in enumerate(self._digit_sums(slab, columns)[:, :, :outputs]):
                words.add_(sums, alpha=1 << (self._bits * place))
        return words

    def _load_wide(self, matrix: Bytes, blocks: list[slice]) -> Limbs:
        (outputs, inputs, _), limb = matrix.shape, self._product.dtype
        slabs = self._blank_slabs(wide.limb_count(limb), outputs, inputs, _WIDE_SLAB_COLUMNS)
        for block in blocks:
            raw = torch.from_numpy(matrix[block]).to(self._device)
            self._store(wide.offset_digits(raw, limb), slabs, block)
        # Wide inputs are made into signed digits with their carries, so they need no row sums.
        return Limbs(slabs, torch.zeros(outputs, dtype=torch.int64, device=self._device), None)

    def _wide_words(self, matrix: Limbs, values: Tensor) -> Tensor:
        """As `words`, in bytes. Every engine takes torch's products for these."""
        digits, outputs = wide.offset_digits(values, self._product.dtype), len(matrix.row_sums)
        total = wide.WideSum(len(values), outputs, self._device)
        for slab, columns in zip(matrix.slabs, digits.split(_WIDE_SLAB_COLUMNS, 2), strict=True):
            for place, sums in enumerate(self._digit_sums(slab, columns)[:, :, :outputs]):
                total.add(sums, self._bits * place)
            total.carry()
        return total.bytes()

    def _blank_slabs(self, limbs: int, outputs: int, inputs: int, columns: int) -> list[Tensor]:
        return [
            self._zeros(limbs, _aligned(outputs), _aligned(min(columns, inputs - start)))
            for start in range(0, inputs, columns)
        ]

    def _store(self, offset_digits: Tensor, slabs: list[Tensor], rows: slice) -> None:
        signed = offset_digits.bitwise_xor_(-self._half)
        for slab, columns in zip(slabs, signed.split(slabs[0].shape[2], dim=2), strict=True):
            slab[:, rows, : columns.shape[2]] = columns

    def _digit_sums(self, slab: Tensor, digits: Tensor) -> Tensor:
        """For each place in the word, the sum of the limb products that land on it."""
        count, rows, columns = digits.shape
        # All digits go through the matrix together, so that each of its limbs is read once.
        # Padding may hold anything: it meets the matrix's zeros, or its results are dropped.
        stacked = slab.new_empty(max(count * rows, self._least_rows), slab.shape[2])
        stacked[: count * rows].view(count, rows, -1)[:, :, :columns] = digits
        stacked.bitwise_xor_(-self._half)
        sums = self._product.multiply(stacked, slab[0])[: count * rows]
        for place in range(1, min(len(slab), count)):
            needed = (count - place) * rows
            product = self._product.multiply(stacked[: max(needed, self._least_rows)], slab[place])
            sums[place * rows :].add_(product[:needed])
        return sums.view(count, rows, -1)

    def _integers(self, block: Bytes) -> Tensor:
        rows, columns, width = block.shape
        raw = torch.zeros(rows, columns, 8, dtype=torch.uint8, device=self._device)
        raw[:, :, 8 - width :] = torch.from_numpy(block).to(self._device)
        return raw.view(torch.int64)[:, :, 0] >> (64 - 8 * width)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self._product.dtype, device=self._device)

    def _offset(self, count: int) -> int:
        """Half the range in each of `count` limbs, as an int64."""
        total = sum(self._half << (self._bits * place) for place in range(count))
        return total - (1 << 64) if total >> 63 else total

    def _limbs_needed(self, value: int) -> int:
        most = 64 // self._bits
        fits = (n for n in range(1, most) if 0 <= value + self._offset(n) < 1 << (self._bits * n))
        return next(fits, most)


def _on_host(raw: Tensor) -> Bytes:
    if not raw.is_cuda:
        return raw.contiguous().numpy()
    # torch keeps pinned blocks for reuse, and the GPU writes to them directly.
    return torch.empty(raw.shape, dtype=raw.dtype, pin_memory=True).copy_(raw).numpy()


def _aligned(size: int) -> int:
    return round_up(size, _ALIGN)
