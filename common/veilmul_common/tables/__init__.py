"""CSV, Excel and Parquet tables, as people save them. Needs pandas, PyArrow and openpyxl."""

from veilmul_common.tables.grid import Spelling
from veilmul_common.tables.names import name_key
from veilmul_common.tables.reading import read_table
from veilmul_common.tables.table import Table
from veilmul_common.tables.writing import (
    TABLE_SUFFIXES,
    check_output,
    write_figure,
    write_table,
)

__all__ = [
    "TABLE_SUFFIXES",
    "Spelling",
    "Table",
    "check_output",
    "name_key",
    "read_table",
    "write_figure",
    "write_table",
]
