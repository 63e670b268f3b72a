"""Showing text that came from a file or from a server."""

import unicodedata

# Controls, surrogates, unassigned code points, and the separators of lines and paragraphs.
_UNSAFE_CATEGORIES = ("Cc", "Cs", "Cn", "Zl", "Zp")
# These reorder the text that follows them. Joiners, which some scripts need, are not among them.
_REORDERING = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")
_LONGEST_FROM_SERVER = 400


def printable(text: object) -> str:
    """The text with escapes in place of whatever could steer a terminal or reorder a line."""
    return "".join(ascii(letter)[1:-1] if _is_unsafe(letter) else letter for letter in str(text))


def server_text(text: str) -> str:
    """A server's text, printable and cut short."""
    return printable(text[:_LONGEST_FROM_SERVER])


def counted(count: int, noun: str) -> str:
    """Such as "1 day" or "1,000 days"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _is_unsafe(letter: str) -> bool:
    return (
        unicodedata.category(letter) in _UNSAFE_CATEGORIES
        or unicodedata.bidirectional(letter) in _REORDERING
    )
