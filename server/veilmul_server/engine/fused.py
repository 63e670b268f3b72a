"""The limb product as three Triton kernels: split into digits, multiply, and add up the places.

Digit planes are stacked, so row `place * rows + t` holds digit `place` of row t. Shifting that
stack down by `rows` for each limb of the matrix lines up all the products that land on one place,
and they add up in the tensor cores' own registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from veilmul_server.engine.limbs import INT8, LimbEngine, Limbs

_MOST_TERMS = (1 << 17) - 1  # products of two int8 that an int32 can add up
_SPLIT_COLUMNS = 1024
_JOIN_COLUMNS = 512


class Tile(NamedTuple):
    """The part of a product that one GPU program computes, and how it is launched."""

    rows: int
    outputs: int
    columns: int
    warps: int
    stages: int


# The first that holds all the digit rows is used, or else the last. These were the fastest on an
# H200, and none needs more than the 99 KiB of shared memory that smaller GPUs have.
TILES = (Tile(16, 64, 256, 4, 4), Tile(128, 64, 128, 4, 4), Tile(128, 128, 128, 4, 3))


class FusedEngine(LimbEngine):
    """The engine that computes in Triton kernels."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, INT8)
        self.name = "fused int8"

    def words(self, matrix: Limbs, values: Tensor) -> Tensor:
        rows, inputs, places = values.shape
        values, outputs, first = values.contiguous(), len(matrix.row_sums), 0
        words = torch.empty(rows, outputs, dtype=torch.int64, device=values.device)
        tile = next((tile for tile in TILES if places * rows <= tile.rows), TILES[-1])
        with torch.cuda.device(values.get_device()):  # Triton launches on the current one
            for slab in matrix.slabs:
                limbs, height, columns = slab.shape
                digits = slab.new_empty(places * rows, columns)
                _split[(rows * triton.cdiv(columns, _SPLIT_COLUMNS),)](
                    values, digits, rows, inputs, first, columns, places, _SPLIT_COLUMNS
                )
                steps = triton.cdiv(columns, tile.columns)
                parts = triton.cdiv(steps, _MOST_TERMS // (limbs * tile.columns))
                sums = digits.new_empty(parts, len(digits), height, dtype=torch.int32)
                tiles = triton.cdiv(len(digits), tile.rows) * triton.cdiv(height, tile.outputs)
                _multiply[(tiles, parts)](
                    digits, slab, sums, rows, places, limbs, slab.stride(0) // columns, height,
                    columns, *tile[:3], num_warps=tile.warps, num_stages=tile.stages,
                )  # fmt: skip
                _join[(rows * triton.cdiv(outputs, _JOIN_COLUMNS),)](
                    sums, matrix.row_sums, words, rows, outputs, parts, first, height, places,
                    _JOIN_COLUMNS,
                )  # fmt: skip
                first += columns
        return words


# Triton would compile anew for sizes that are 1 or divisible by 16, and stall the device meanwhile.
# Only the padded sizes, which always are so divisible, are left for it to see.
@triton.jit(do_not_specialize=["rows", "inputs", "first"])
def _split(
    values: tl.tensor,
    digits: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    places: tl.constexpr,
    block: tl.constexpr,
) -> None:
    blocks = tl.cdiv(columns, block)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = (tl.program_id(0) % blocks * block + tl.arange(0, block))[:, None]
    place = tl.arange(0, 8)[None, :]
    source = values + (row * inputs + first + column) * places + place
    raw = tl.load(source, (first + column < inputs) & (place < places), 0)
    # Flipping a digit's top bit takes 128 off it, with no carry. `_join` puts that back.
    signed = (raw ^ 0x80).to(tl.int8)
    target = digits + (place * rows + row) * columns + column
    tl.store(target, signed, (column < columns) & (place < places))


@triton.jit(do_not_specialize=["rows", "places", "limbs"])
def _multiply(
    digits: tl.tensor,
    slab: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    limbs: tl.tensor,
    limb_height: tl.tensor,
    height: tl.tensor,
    columns: tl.tensor,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    # Programs that run together take a few row tiles across many outputs, and so share the cache.
    stacked, across = places * rows, tl.cdiv(height, tile_outputs)
    band, in_band = tl.program_id(0) // (8 * across), tl.program_id(0) % (8 * across)
    band_tiles = tl.minimum(tl.cdiv(stacked, tile_rows) - 8 * band, 8)
    top = (8 * band + in_band % band_tiles) * tile_rows
    row = top + tl.arange(0, tile_rows)
    output = in_band // band_tiles * tile_outputs + tl.arange(0, tile_outputs)
    steps = tl.cdiv(tl.cdiv(columns, tile_columns), tl.num_programs(1))
    column = tl.program_id(1) * steps * tile_columns + tl.arange(0, tile_columns)

    total = tl.zeros((tile_rows, tile_outputs), tl.int32)
    for limb in range(tl.minimum(limbs, (top + tile_rows - 1) // rows + 1)):
        source = row - limb * rows
        present = ((source >= 0) & (row < stacked))[:, None]
        left = digits + source.to(tl.int64)[:, None] * columns + column[None, :]
        weight_row = limb * limb_height + tl.minimum(output, height - 1)
        right = slab + weight_row.to(tl.int64)[None, :] * columns + column[:, None]
        for step in range(steps):
            inside = column < columns - step * tile_columns
            some_digits = tl.load(left, present & inside[None, :], 0)
            some_weights = tl.load(right, inside[:, None], 0)
            total = tl.dot(some_digits, some_weights, total, out_dtype=tl.int32)
            left += tile_columns
            right += tile_columns
    target = sums + (tl.program_id(1) * stacked + row).to(tl.int64)[:, None] * height
    tl.store(target + output[None, :], total, (row < stacked)[:, None] & (output < height)[None, :])


@triton.jit(do_not_specialize=["rows", "outputs", "parts", "first"])
def _join(
    sums: tl.tensor,
    row_sums: tl.tensor,
    words: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    parts: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    places: tl.constexpr,
    block: tl.constexpr,
) -> None:
    blocks = tl.cdiv(outputs, block)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    output = tl.program_id(0) % blocks * block + tl.arange(0, block)
    target, wanted = words + row * outputs + output, output < outputs
    total = tl.load(target, wanted & (first > 0), 0)  # what the earlier slabs gave
    flipped = tl.load(row_sums + output, wanted & (first == 0), 0) * 128
    for place in tl.static_range(places):
        total += flipped << (8 * place)
    for part in range(parts):
        for place in tl.static_range(places):
            source = sums + ((part * places + place) * rows + row) * height + output
            total += tl.load(source, output < height, 0).to(tl.int64) << (8 * place)
    tl.store(target, total, wanted)
