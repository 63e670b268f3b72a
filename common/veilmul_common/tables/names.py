"""Comparing and showing text that came from a user's file."""

import unicodedata
from collections.abc import Collection, Iterable

_LONGEST_QUOTE = 60
_MOST_LISTED = 12


def name_key(name: object) -> str:
    """Equal for names that differ only in letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def count_matches(cells: Iterable[object], keys: Collection[str]) -> int:
    return len({key for key in map(name_key, cells) if key in keys})


def quoted(text: object) -> str:
    """A cell or a name, for a message."""
    whole = str(text)
    return repr(whole if len(whole) <= _LONGEST_QUOTE else whole[:_LONGEST_QUOTE] + "…")


def listed(names: Iterable[object]) -> str:
    every = list(names)
    more = len(every) - _MOST_LISTED
    shown = ", ".join(map(quoted, every[:_MOST_LISTED]))
    return f"{shown} and {more:,} more" if more > 0 else shown
