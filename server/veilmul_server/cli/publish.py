"""`veilmul-server publish`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from veilmul_common.models.manifest import require_model_name


def publish(
    plugin: Annotated[str, Argument(help="An installed plugin, such as huggingface.")],
    source: Annotated[str, Argument(help="What it is to load: a hub name, a folder, a file.")],
    models: Annotated[Path, Option(envvar="VEILMUL_MODELS", help="The folder of bundles.")],
    name: Annotated[str | None, Option(help="For clients; by default the source's.")] = None,
    replace: Annotated[bool, Option("--replace", help="Overwrite that bundle.")] = False,
) -> None:
    """Build a model bundle and print its root."""
    from veilmul_server.hosting.bundle import require_room
    from veilmul_server.hosting.publish import make_bundle
    from veilmul_server.plugins import find_plugin

    name = name or Path(source).name
    require_model_name(name)
    require_room(models / name, replace=replace)
    bundle = make_bundle(find_plugin(plugin)(source), plugin)
    bundle.write(models / name, replace=replace)
    print(f"Published {name}. Give clients its root by a channel that they trust:", file=sys.stderr)
    print(bundle.root.hex())
