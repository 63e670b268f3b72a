"""The recovery attempts, on every level and on the controls."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from veilmul.audit import observers
from veilmul.audit.attempts import FAILS_BELOW, SUCCEEDS_FROM, attack
from veilmul.audit.modes import DEVICE, MODES, USER, Claim, Mode, Stage
from veilmul.audit.observers import Observer


class Outcome(NamedTuple):
    """The scores of all recovery attempts on one subject under one protection."""

    subject: str
    protection: str
    must_resist: bool
    scores: dict[str, float]

    @property
    def claim(self) -> Claim:
        if self.must_resist:
            text = f"Every attempt on the {self.subject} fails ({self.protection})"
            return Claim(text, max(self.scores.values()) < FAILS_BELOW)
        text = f"Every attempt on the {self.subject} succeeds ({self.protection})"
        return Claim(text, min(self.scores.values()) >= SUCCEEDS_FROM)


def recovery_attempts(stage: Stage, random: np.random.Generator) -> Iterator[Outcome]:
    def outcomes(subject: str, real: dict[Mode, Observer], hidden_from: int) -> Iterator[Outcome]:
        for mode, observe in real.items():
            name = str(mode) if subject == "inputs" else f"level {mode.level}"
            yield Outcome(subject, name, mode.level >= hidden_from, attack(observe, random))
        for name, reused in (("control: α·x alone", False), ("control: one pad reused", True)):
            control = observers.weakened(next(iter(real.values())), reused_pad=reused)
            yield Outcome(subject, name, False, attack(control, random))

    yield from outcomes("inputs", {mode: observers.of_inputs(stage, mode) for mode in MODES}, 2)
    yield from outcomes("matrix", {Mode(n): observers.of_matrix(stage, n) for n in (2, 3)}, 3)


def id_claims(stage: Stage) -> Iterator[Claim]:
    for level in range(4):
        stage.server.greetings.clear()
        stage.connect(Mode(level)).close()
        found = [name.encode() in b"".join(stage.server.greetings) for name in (USER, DEVICE)]
        verb = "do not reach" if level else "reach"
        yield Claim(
            f"User and device ids {verb} the server at level {level}", found == [not level] * 2
        )
