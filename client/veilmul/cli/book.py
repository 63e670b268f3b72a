"""The arguments and files of the commands that simulate a book."""

import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option

from veilmul.cli.job import FinanceJob
from veilmul_common.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

Prices = Annotated[
    Path | None, Argument(metavar="PRICES", help="A date column and one column an asset.")
]
Positions = Annotated[Path, Option(help="The columns asset and value; negative if short.")]
Covariance = Annotated[
    Path | None, Option(help="Your own covariance of daily log returns, in place of PRICES.")
]
Invert = Annotated[
    bool, Option("--invert", help="Prices are units of the asset for one of yours, as the ECB's.")
]
Confidence = Annotated[float, Option(help="As a fraction.")]
Window = Annotated[
    int | None, Option(help="Days of returns.", show_default="500, or all of 250 or more")
]
Paths = Annotated[int, Option(help="Scenarios to simulate.")]
Seed = Annotated[int | None, Option(help="Fixes the scenarios.", show_default="random")]
StudentT = Annotated[
    float | None,
    Option("--student-t", metavar="DEGREES", help="Student-t shocks in place of normal ones."),
]

PATHS = 20_000


class Book(NamedTuple):
    """A book's positions, with the prices or the covariance that its risk comes from."""

    prices: "pd.DataFrame | None"
    positions: "pd.Series"
    covariance: "pd.DataFrame | None"


def read_book(
    job: FinanceJob, prices: Path | None, positions: Path, covariance: Path | None, *, invert: bool
) -> Book:
    from veilmul import finance

    held = finance.read_positions(positions, job.spelling)
    if covariance:
        return Book(None, held, finance.read_covariance(covariance, job.spelling))
    if not prices:
        raise InputError("name a file of prices, or give --covariance")
    table = finance.read_series(prices, held.index, job.spelling)
    return Book(inverted(table) if invert else table, held, None)


def inverted(prices: "pd.DataFrame") -> "pd.DataFrame":
    """Prices of zero or less are left as they are, for the message that refuses them."""
    return prices.mask(prices > 0, 1 / prices)


def any_seed(seed: int | None) -> int:
    """A seed that the report can show, so that every run can be repeated."""
    return secrets.randbits(32) if seed is None else seed
