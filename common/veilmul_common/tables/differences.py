"""Lining up two lists of rows, to find where they differ."""

import bisect
import difflib
from collections import Counter
from collections.abc import Iterator, Sequence


def unmatched(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[range, range]]:
    """Stretches that differ. Unique rows anchor it: difflib alone is quadratic in many edits."""
    i = j = 0
    for next_i, next_j in (*_anchors(old, new), (len(old), len(new))):
        stop_i, stop_j = next_i, next_j
        while i < stop_i and j < stop_j and old[i] == new[j]:
            i, j = i + 1, j + 1
        while i < stop_i and j < stop_j and old[stop_i - 1] == new[stop_j - 1]:
            stop_i, stop_j = stop_i - 1, stop_j - 1
        if i < stop_i or j < stop_j:
            matcher = difflib.SequenceMatcher(None, old[i:stop_i], new[j:stop_j])
            for tag, a, b, c, d in matcher.get_opcodes():
                if tag != "equal":
                    yield range(i + a, i + b), range(j + c, j + d)
        i, j = next_i + 1, next_j + 1


def _anchors(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    """The longest run of rows that are once in each table, and in the same order in both."""
    old_counts, new_counts = Counter(old), Counter(new)
    places = {row: j for j, row in enumerate(new) if new_counts[row] == old_counts[row] == 1}
    ends: list[tuple[int, int]] = []
    previous: dict[tuple[int, int], tuple[int, int] | None] = {}
    for pair in ((i, places[row]) for i, row in enumerate(old) if row in places):
        length = bisect.bisect(ends, pair[1], key=lambda end: end[1])
        previous[pair] = ends[length - 1] if length else None
        ends[length : length + 1] = [pair]
    run = ends[-1:]
    while run and (earlier := previous[run[-1]]):
        run.append(earlier)
    return run[::-1]
