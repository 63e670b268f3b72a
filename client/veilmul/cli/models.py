"""`veilmul models`."""

import dataclasses
import json
from typing import Annotated

from typer import Option

from veilmul.cli.connection import Connection, with_connection


@with_connection
def models(
    connection: Connection,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the models that a server hosts."""
    connection.require_server()
    with connection.open() as client:
        hosted = client.models()
    if as_json:
        print(json.dumps([dataclasses.asdict(model) for model in hosted], indent=2))
        return
    width = max((len(model.name) for model in hosted), default=0)
    for model in hosted:
        print(f"{model.name:{width}}  {model.root}  {model.parameters:,} values, {model.plugin}")
    if not hosted:
        print("The server hosts no models.")
