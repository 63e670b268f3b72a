"""CSV and its relatives, plain or as the one file in a zip archive."""

import contextlib
import csv
import itertools
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from veilmul_common.errors import InputError
from veilmul_common.tables.grid import HEADER_WITHIN, Grid, gather, require_bytes
from veilmul_common.tables.names import count_matches

# The comma comes last: decimal commas make it look like a separator in any file.
_SEPARATORS = "\t;|,"


def read_delimited(file: Path | zipfile.Path, source: str, keys: set[str], encoding: str) -> Grid:
    try:
        with file.open("r", encoding=encoding, newline="") as text:
            top = list(itertools.islice(text, HEADER_WITHIN))
            if declared := re.fullmatch(r'"?sep=(.)"?\s*', "".join(top[:1])):
                top[0] = "\n"
            separator = declared[1] if declared else _choose_separator(top, keys)
            grid = gather(source, _records(itertools.chain(top, text), separator, source))
    except (UnicodeError, LookupError):
        raise InputError(
            f"{source}: this is not {encoding.removesuffix('-sig')} text. Save it as CSV UTF-8, "
            "or name its encoding, such as --encoding cp1252 or --encoding utf-16"
        ) from None
    return replace(grid, comma_separated=separator == ",")


def read_zipped(path: Path, source: str, keys: set[str], encoding: str) -> Grid:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [
                member
                for member in archive.infolist()
                if not member.is_dir() and not member.filename.startswith("__MACOSX/")
            ]
            if len(members) != 1:
                raise InputError(f"{source}: expected one CSV file inside, found {len(members)}")
            require_bytes(source, members[0].file_size)
            member = zipfile.Path(archive, members[0].filename)
            return read_delimited(member, source, keys, encoding)
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise InputError(f"{source}: the archive cannot be read ({error})") from None


def _records(lines: Iterable[str], separator: str, source: str) -> Iterator[tuple[int, list[str]]]:
    # Strict, or a quote that is never closed would swallow the rest of the file.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    row = 1
    try:
        for cells in reader:
            yield row, cells
            row = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}, row {row}: check the quotation marks ({error})") from None


def _choose_separator(lines: list[str], keys: Collection[str]) -> str:
    """The one that brings out the wanted names, or else splits most rows alike."""

    def merit(separator: str) -> tuple[int, bool]:
        rows: list[list[str]] = []
        with contextlib.suppress(csv.Error):  # reading reports it, with its row
            rows += filter(None, csv.reader(lines, delimiter=separator, skipinitialspace=True))
        widths = Counter(len(row) for row in rows if len(row) > 1)
        regular = 2 * max(widths.values(), default=0) > len(rows)
        matches = max((count_matches(row, keys) for row in rows), default=0)
        return matches, regular or separator == ","

    return max(_SEPARATORS, key=merit)
