"""`veilmul-server publish` and `root`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from veilmul_common.models.manifest import require_model_name
from veilmul_server.plugins import find_plugin

if TYPE_CHECKING:
    from veilmul_server.hosting.bundle import Bundle

PluginName = Annotated[str, Argument(help="An installed plugin, such as huggingface.")]
Checkpoint = Annotated[str, Argument(help="What it is to load: a hub name, a folder, a file.")]


def publish(
    plugin: PluginName,
    source: Checkpoint,
    models: Annotated[Path, Option(envvar="VEILMUL_MODELS", help="The folder of bundles.")],
    name: Annotated[str | None, Option(help="For clients; by default the source's.")] = None,
    replace: Annotated[bool, Option("--replace", help="Overwrite that bundle.")] = False,
) -> None:
    """Build a model bundle and print its root."""
    from veilmul_server.hosting.bundle import require_room

    name = name or Path(source).name
    require_model_name(name)
    require_room(models / name, replace=replace)
    bundle = _bundle(plugin, source)
    bundle.write(models / name, replace=replace)
    print(f"Published {name}. Give clients its root by a channel that they trust:", file=sys.stderr)
    print(bundle.root.hex())


def root(plugin: PluginName, source: Checkpoint) -> None:
    """Print the root that publishing would give, and write nothing.

    With it, a client need not take an operator's word for which model a server hosts.
    """
    print(_bundle(plugin, source).root.hex())


def _bundle(plugin: str, source: str) -> "Bundle":
    from veilmul_server.hosting.publish import make_bundle

    return make_bundle(find_plugin(plugin)(source), plugin)
