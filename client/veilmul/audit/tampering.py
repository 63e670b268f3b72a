"""False replies of many kinds, each beside an honest one, through the SDK's own checks."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import veilmul
from veilmul.audit.modes import MODES, Mode, Stage, params_in, params_of
from veilmul.core.scheme import Precision
from veilmul.core.session import Session
from veilmul.net.link import Link
from veilmul_common.arrays import Array, Bytes
from veilmul_common.sizes import ceil_div

_OUTPUTS, _INPUTS, _ROWS = 12, 40, 4
_PRECISIONS: tuple[Precision, ...] = ("standard", "high")


@dataclass
class TamperCounts:
    """How the false and the honest replies of one mode fared.

    `harmless` lies changed only bits that are rounded away, and the result was still right.
    """

    mode: str
    tampered: int = 0
    rejected: int = 0
    harmless: int = 0
    wrong_accepted: int = 0
    honest: int = 0
    false_alarms: int = 0


class Liar:
    """A maker of false replies.

    Each public method is one kind of lie. It takes a reply with a row of bytes for each row.
    """

    def __init__(self, random: np.random.Generator, word_bytes: int) -> None:
        self._random, self._word_bytes = random, word_bytes
        self.earlier: Bytes | None = None

    def flip_any_bit(self, reply: Bytes) -> Bytes:
        reply.ravel()[self._random.integers(reply.size)] ^= 1 << int(self._random.integers(8))
        return reply

    def flip_a_top_bit(self, reply: Bytes) -> Bytes:
        return self._flip_tops(reply, 1)

    def flip_two_top_bits(self, reply: Bytes) -> Bytes:
        return self._flip_tops(reply, 2)

    def replace_a_word(self, reply: Bytes) -> Bytes:
        self._words(reply)[0, self._random.integers(_OUTPUTS)] = self._random.integers(
            256, size=self._word_bytes
        )
        return reply

    def swap_rows(self, reply: Bytes) -> Bytes:
        return np.roll(reply, 1, axis=0)

    def swap_outputs(self, reply: Bytes) -> Bytes:
        return np.roll(reply, self._word_bytes, axis=1)

    def repeat_a_row(self, reply: Bytes) -> Bytes:
        reply[-1] = reply[0]
        return reply

    def replay(self, reply: Bytes) -> Bytes:
        return self.earlier if self.earlier is not None else reply[::-1]

    def send_zeros(self, reply: Bytes) -> Bytes:
        return np.zeros_like(reply)

    def send_noise(self, reply: Bytes) -> Bytes:
        return self._random.integers(256, size=reply.shape, dtype=np.uint8)

    def truncate(self, reply: Bytes) -> Bytes:
        return reply.ravel()[: self._random.integers(reply.size)]

    def append_a_row(self, reply: Bytes) -> Bytes:
        return np.vstack((reply, reply[:1]))

    def _words(self, reply: Bytes) -> Bytes:
        return reply.reshape(len(reply), -1, self._word_bytes)

    def _flip_tops(self, reply: Bytes, count: int) -> Bytes:
        places = self._random.choice(_OUTPUTS, count, replace=False)
        self._words(reply)[self._random.integers(len(reply)), places, -1] ^= 0x80
        return reply


KINDS = [name for name in vars(Liar) if not name.startswith("_")]


class _ForgivingSession(Session):
    """A real client closes at the first lie. This one goes on, which only helps the liar."""

    def open_link(
        self, endpoint: veilmul.Endpoint, on_failed_check: Callable[[veilmul.IntegrityError], None]
    ) -> Link:
        return super().open_link(endpoint, lambda _: None)

    def end_after(self, failed_check: veilmul.IntegrityError) -> None:
        pass


def tamper(
    stage: Stage, random: np.random.Generator, trials: int, advance: Callable[[float], None]
) -> list[TamperCounts]:
    each = ceil_div(trials, len(MODES) * len(_PRECISIONS))
    tallies = []
    for mode in MODES:
        tallies.append(tally := TamperCounts(str(mode)))
        for precision in _PRECISIONS:
            _lying_server(stage, mode, precision, random, each, tally)
            advance(1 / (len(MODES) * len(_PRECISIONS)))
    return [*tallies, _lying_in_set_up(stage, random)]


def _lying_server(
    stage: Stage,
    mode: Mode,
    precision: Precision,
    random: np.random.Generator,
    trials: int,
    tally: TamperCounts,
) -> None:
    with stage.connect_with(_ForgivingSession, mode) as client:
        w = random.standard_normal((_OUTPUTS, _INPUTS))
        matrix = client.upload(w, pads=mode.pads, precision=precision)
        liar = Liar(random, params_of(matrix).reply_bytes)

        def remember(reply: Bytes) -> Bytes:
            liar.earlier = reply
            return reply

        for kind in itertools.islice(itertools.cycle(KINDS), trials):
            x = random.standard_normal((_ROWS, _INPUTS))
            stage.server.falsify = getattr(liar, kind)
            found = _attempt(matrix, x)
            stage.server.falsify = remember
            honest = _attempt(matrix, x)
            _count(tally, found, honest, x @ w.T)
        stage.server.falsify = None


def _lying_in_set_up(stage: Stage, random: np.random.Generator) -> TamperCounts:
    """A false hint or a lying dealer, each with a client of its own that does close."""
    tally, w = (
        TamperCounts("false hints and lying dealers"),
        random.standard_normal((_OUTPUTS, _INPUTS)),
    )
    x = np.vstack((np.zeros(_INPUTS), random.standard_normal(_INPUTS)))
    for mode in (mode for mode in MODES if mode.pads in ("lattice", "dealer")):
        liar = Liar(random, params_in(mode).word_bytes)
        for lie in (liar.replace_a_word, liar.swap_outputs, liar.send_noise, liar.truncate):
            found, honest = (_set_up_and_run(stage, mode, w, x, each) for each in (lie, None))
            _count(tally, found, honest, x @ w.T)
    stage.dealer.falsify = stage.server.falsify = None
    return tally


def _set_up_and_run(
    stage: Stage, mode: Mode, w: Array, x: Array, lie: Callable[[Bytes], Bytes] | None
) -> Array | None:
    stage.dealer.falsify, stage.server.falsify = (lie, None) if mode.has_dealer else (None, lie)
    with stage.connect(mode) as client, contextlib.suppress(veilmul.IntegrityError):
        matrix = client.upload(w, pads=mode.pads, precision="standard")
        stage.server.falsify = None
        return matrix(x)
    return None


def _attempt(matrix: veilmul.Matrix, x: Array) -> Array | None:
    try:
        return matrix(x)
    except veilmul.IntegrityError:
        return None


def _count(tally: TamperCounts, found: Array | None, honest: Array | None, wanted: Array) -> None:
    is_right = honest is not None and np.allclose(honest, wanted, atol=1e-2)
    tally.honest += 1
    tally.false_alarms += not is_right
    tally.tampered += 1
    if found is None:
        tally.rejected += 1
    elif honest is not None and np.array_equal(found, honest):
        tally.harmless += 1
    else:
        tally.wrong_accepted += 1
