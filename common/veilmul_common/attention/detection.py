"""Finding card numbers, IBANs, e-mail addresses and phone numbers.

Every repeat in a pattern is bounded, so the time is linear in the text.
"""

import re
from collections.abc import Callable, Iterator

from veilmul_common.attention.marks import Span

_GAP = r"[\s.\-\u2010-\u2015]"
# These two match inside a look-ahead, so that a number is found wherever it starts in a run.
_CARD = re.compile(rf"(?<!\d)(?=(\d(?:{_GAP}{{0,3}}\d){{12,18}}))")
_IBAN = re.compile(r"(?<![a-z0-9])(?=([a-z]{2}\d\d(?:[\s-]{0,2}[a-z0-9]){11,30}))", re.I | re.A)
_EMAIL = re.compile(r"[\w.%+'-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}")
_PHONE = re.compile(
    rf"(?<![\d$€£¥])(?:\+\d|\(?\d)(?:(?:{_GAP}|[()/]){{0,3}}\d){{6,18}}(?![\d%$€£¥])"
)
_DATE_OR_AMOUNT = re.compile(
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})(?: \d\d?)?"
    r"|[1-9]\d{0,2}(?:[ .]\d{3}){2}|\d+\.\d\d?|(?:19|20)\d\d ?[-–/] ?(?:19|20)\d\d"
)


def detect(text: str, strength: float = 1.0) -> list[Span]:
    plain = re.sub(r"[^\S ]", " ", text)  # such as the no-break spaces of a pasted IBAN
    found = [
        *_checked(_CARD, plain, 13, _passes_luhn),
        *_checked(_IBAN, plain, 15, _passes_mod_97),
        *(match.span() for match in _EMAIL.finditer(plain)),
        *(m.span() for m in _PHONE.finditer(plain) if not _DATE_OR_AMOUNT.fullmatch(m[0])),
    ]
    return [Span(start, stop, strength) for start, stop in sorted(set(found))]


def _checked(
    pattern: re.Pattern[str], text: str, shortest: int, passes: Callable[[str], bool]
) -> Iterator[tuple[int, int]]:
    """A match may run on into an expiry date or a word: take its longest start that passes."""
    for match in pattern.finditer(text):
        places = [at for at in range(*match.span(1)) if text[at].isalnum()]
        characters = "".join(text[at] for at in places)
        for count in range(len(places), shortest - 1, -1):
            stop = places[count - 1] + 1
            if not text[stop : stop + 1].isalnum() and passes(characters[:count]):
                yield places[0], stop
                break


def _passes_luhn(digits: str) -> bool:
    values = [int(digit) * (1 + at % 2) for at, digit in enumerate(reversed(digits))]
    return sum(value // 10 + value % 10 for value in values) % 10 == 0


def _passes_mod_97(iban: str) -> bool:
    return int("".join(str(int(letter, 36)) for letter in iban[4:] + iban[:4])) % 97 == 1
