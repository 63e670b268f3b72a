"""Options that several commands share, declared once as the fields of a dataclass."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Command = Callable[..., None]


def option_group(name: str, group: type) -> Callable[[Command], Command]:
    """Show Typer the fields of `group` in place of a command's parameter `name`."""
    fields = inspect.signature(group).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            gathered = group(**{field: given.pop(field) for field in fields})
            command(**{name: gathered}, **given)

        return show_parameters(run, [*parameters_but(command, name), *fields.values()])

    return decorate


def parameters_but(command: Callable[..., object], name: str) -> list[inspect.Parameter]:
    return [each for each in inspect.signature(command).parameters.values() if each.name != name]


def show_parameters(command: Command, parameters: list[inspect.Parameter]) -> Command:
    """Typer reads both the signature and the annotations, and passes everything by keyword."""
    keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in keywords}
    return command
