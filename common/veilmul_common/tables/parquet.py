"""Parquet files."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from veilmul_common.arrays import Array, Floats
from veilmul_common.errors import InputError
from veilmul_common.tables.grid import TEXT, Grid, require_bytes, require_cells

_UNNAMED_INDEX = "__index_level_"  # how pandas stores an index that has no name


def read_parquet(path: Path, source: str) -> Grid:
    """The column names come first, as row 0, so that the data's rows count from 1."""
    try:
        with path.open("rb") as file:
            stored = pq.ParquetFile(file)
            layout = stored.metadata
            require_cells(source, layout.num_rows * layout.num_columns)
            groups = map(layout.row_group, range(layout.num_row_groups))
            require_bytes(source, sum(group.total_byte_size for group in groups))
            table = stored.read()
    except pa.ArrowException as error:
        raise InputError(f"{source}: this is no readable Parquet file ({error})") from None
    names = ["" if name.startswith(_UNNAMED_INDEX) else name for name in table.column_names]
    shape = table.num_rows + 1, len(names)
    texts, numbers = np.zeros(shape, TEXT), np.full(shape, np.nan)
    filled = np.arange(shape[0]) == 0
    for at, index in enumerate(sorted(range(len(names)), key=lambda index: bool(names[index]))):
        column, texts[0, at] = table.column(index), names[index]
        kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
        if any(is_kind(column.type) for is_kind in kinds):
            numbers[1:, at] = column.cast(pa.float64(), safe=False).to_numpy()
            if not pa.types.is_floating(column.type):
                _keep_long_numbers(column, texts[1:, at], numbers[1:, at])
        else:
            texts[1:, at] = ["" if cell is None else str(cell) for cell in column.to_pylist()]
        if names[index]:
            filled[1:] |= ~column.is_null(nan_is_null=True).to_numpy()
    grid = Grid(source, np.arange(shape[0]), texts, numbers, np.full(*shape))
    return grid if filled.all() else grid.take(filled)


def _keep_long_numbers(column: pa.ChunkedArray, texts: Array, numbers: Floats) -> None:
    """An id of 17 digits or more is kept as text where float64 would round it."""
    rows = np.flatnonzero(np.abs(numbers) >= 2**53)
    for row, exact in zip(rows, column.take(rows).to_pylist(), strict=True):
        if exact != float(numbers[row]):
            texts[row], numbers[row] = str(int(exact) if int(exact) == exact else exact), np.nan
