"""What the two commands share."""

import sys
from collections.abc import Callable

import typer

from veilmul_common.errors import InputError, VeilmulError


def new_app(description: str, *, no_args_is_help: bool = False) -> typer.Typer:
    # Rich tracebacks print local variables, and those can be secrets.
    return typer.Typer(
        help=description,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        no_args_is_help=no_args_is_help,
    )


def run_app(app: Callable[[], object]) -> None:
    """Expected failures end in one line and an exit code: 2 for bad input, 1 for the rest."""
    try:
        app()
    except (VeilmulError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
