"""Running the whole audit."""

import dataclasses
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from veilmul.audit import privacy, tampering
from veilmul.audit.modes import Claim, Stage
from veilmul.audit.pictures import Picture, photograph
from veilmul.audit.published import PublishedOutcome, published_attempts
from veilmul.audit.tap import Tap
from veilmul.net.channel import Endpoint
from veilmul.support.progress import progress
from veilmul_common import __version__


@dataclass(frozen=True)
class Findings:
    """All that one audit found."""

    version: str
    time: str
    claims: list[Claim]
    pictures: list[Picture]
    attempts: list[privacy.Outcome]
    published: list[PublishedOutcome]
    tampering: list[tampering.TamperCounts]

    @property
    def passed(self) -> bool:
        return all(claim.holds for claim in self.claims)

    def as_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "version": self.version,
            "time": self.time,
            "claims": [claim._asdict() for claim in self.claims],
            "pictures": [
                {"title": p.title, "psnr": p.psnr, "ssim": p.ssim} for p in self.pictures[1:]
            ],
            "attempts": [outcome._asdict() for outcome in self.attempts],
            "published_outputs": [outcome._asdict() for outcome in self.published],
            "kinds_of_lie": tampering.KINDS,
            "tampering": [dataclasses.asdict(tally) for tally in self.tampering],
        }


def run_audit(server: Endpoint, dealer: Endpoint, trials: int) -> Findings:
    """The data and the lies are new on every run."""
    random = np.random.default_rng()
    with Tap(server) as server_tap, Tap(dealer) as dealer_tap, progress("Auditing", 1.5) as advance:
        stage = Stage(server_tap, dealer_tap)
        claims = list(privacy.id_claims(stage))
        pictures, picture_claims = photograph(stage, random)
        attempts = list(privacy.recovery_attempts(stage, random))
        published = list(published_attempts(stage, random))
        advance(0.5)
        tallies = tampering.tamper(stage, random, trials, advance)
    lies, honest = sum(t.tampered for t in tallies), sum(t.honest for t in tallies)
    claims += [
        *picture_claims,
        *(outcome.claim for outcome in attempts),
        *(outcome.claim for outcome in published),
        Claim(
            f"No wrong result is accepted in {lies:,} tampered calls",
            not any(t.wrong_accepted for t in tallies),
        ),
        Claim(
            f"No false alarm is raised in {honest:,} honest calls",
            not any(t.false_alarms for t in tallies),
        ),
    ]
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return Findings(__version__, now, claims, pictures, attempts, published, tallies)
