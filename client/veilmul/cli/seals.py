"""`veilmul seal` and `veilmul verify`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from veilmul_common.cli.option_groups import option_group
from veilmul_common.cli.table_options import FileOptions
from veilmul_common.errors import InputError, IntegrityError
from veilmul_common.extras import require_extra

Data = Annotated[Path, Argument(metavar="FILE", help="A table: CSV, Excel or Parquet.")]
SealFile = Annotated[
    Path | None, Option("--seal", help="The file of row hashes.", show_default="FILE.seal.json")
]

_LINES = {
    "changed": "changed: row {now} (row {before} when sealed)",
    "moved": "moved:   row {now} (row {before} when sealed)",
    "added": "added:   row {now}",
    "removed": "removed: row {before} of the sealed table",
}


@option_group("reading", FileOptions)
def seal(
    reading: FileOptions,
    data: Data,
    path: SealFile = None,
    image: Annotated[str | None, Option(help="A column of picture files to cover too.")] = None,
    replace: Annotated[bool, Option("--replace", help="Overwrite another seal.")] = False,
) -> None:
    """Print a data set's Merkle root, and keep a hash of each row for `verify`."""
    require_extra("attention")
    from veilmul_common.seals import Seal, require_pictures
    from veilmul_common.tables import check_output, read_table
    from veilmul_common.text import printable

    table = read_table(data, [image] if image else [], reading.spelling)
    path = path or _beside(data)
    check_output(path, [".json"], [data])
    if image:
        require_pictures(table, data.parent, image)
    made = Seal.of(table, data.parent, image)
    if replace or not path.exists():
        made.write(path)
    elif Seal.read(path).root != made.root:
        raise InputError(
            f"{printable(path)} seals other contents. `veilmul verify` shows how they differ, and "
            "--replace overwrites it"
        )
    print(f"Sealed {len(table):,} rows in {printable(path)}. Keep the root apart:", file=sys.stderr)
    print(made.root)


@option_group("reading", FileOptions)
def verify(
    reading: FileOptions,
    data: Data,
    path: SealFile = None,
    root: Annotated[
        str | None, Option(help="The root that you kept, or a model's. It vouches for the seal.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Name the rows that were changed, added or removed since `seal`. Exits with 1 if any were."""
    require_extra("attention")
    from veilmul.cli.printing import show
    from veilmul_common.seals import Seal, changes
    from veilmul_common.tables import read_table
    from veilmul_common.tables.names import listed

    sealed = Seal.read(path or _beside(data))
    if root is not None and root.strip().lower() not in (sealed.root, sealed.public_root):
        raise IntegrityError(f"the seal is not the one with that root: it has {sealed.root}")
    table = read_table(data, filter(None, sealed.columns), reading.spelling)
    now = Seal.of(table, data.parent, sealed.image)
    found = changes(sealed, now)
    if as_json:
        whole = {
            "unchanged": now.root == sealed.root,
            "root": now.root,
            "columns_changed": now.columns != sealed.columns,
            "rows": [change._asdict() for change in found],
        }
        print(json.dumps(whole, indent=2))
    else:
        if now.columns != sealed.columns:
            show(f"columns: {listed(now.columns)} ({listed(sealed.columns)} when sealed)")
        for change in found:
            print(_LINES[change.kind].format(**change._asdict()))
        if now.root == sealed.root:
            print(f"Unchanged: {len(table):,} rows with the root {now.root}")
    if now.root != sealed.root:
        raise Exit(1)


def _beside(data: Path) -> Path:
    return Path(f"{data}.seal.json")
