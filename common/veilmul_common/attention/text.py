"""Cleaning text and splitting it into words, each with its privacy weight."""

import html
import re
import unicodedata
from collections.abc import Sequence

from veilmul_common.attention.detection import detect
from veilmul_common.attention.marks import Span, Weights, token_weights
from veilmul_common.errors import InputError

MAX_CHARACTERS = 50_000

_TAG = re.compile(r"</?[a-z][a-z0-9]{0,15}(?:\s[^<>=]{0,99}=[^<>]{0,999})?\s?/?>", re.I)
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese: a character is a word
_ACCENTS = "\u0300-\u036f\u0900-\u0dff"  # with Indic vowel signs, which \w also leaves out
_TOKEN = re.compile(rf"&#?\w{{1,10}};|(?:[^\W{_UNSPACED}]|[{_ACCENTS}])+|\S")
_QUOTES = str.maketrans("‘’“”", "''\"\"")


def split_words(
    text: str, marks: Sequence[Span] = (), detected: float = 1.0
) -> tuple[list[str], Weights]:
    """Without markup, letter case or control characters. `detected` is the strength for `detect`.

    What has the strongest mark is taken out first, so not even its length is left.
    """
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"a text may have at most {MAX_CHARACTERS:,} characters")
    spans, letters = [*marks, *detect(text, detected)], list(text)
    if any(span.stop > len(text) for span in spans):
        raise InputError("a mark runs past the end of its text")
    for span in spans:
        if span.strength == 1:
            letters[span.start : span.stop] = " " * (span.stop - span.start)
    kept = _TAG.sub(lambda tag: " " * len(tag[0]), "".join(letters))
    tokens = [(word, m.span()) for m in _TOKEN.finditer(kept) if (word := _cleaned(m[0]))]
    return [word for word, _ in tokens], token_weights([place for _, place in tokens], spans)


def _cleaned(token: str) -> str:
    word = unicodedata.normalize("NFKC", html.unescape(token)).casefold().translate(_QUOTES)
    return "".join(filter(str.isprintable, word)).strip()
