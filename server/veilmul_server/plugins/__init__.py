"""The plugin interface. docs/plugins.md has a complete example.

A plugin is a function that an entry point in the group `veilmul.plugins` names. It runs only in
`veilmul-server publish`; serving a bundle, or calling it, needs none of its code.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, Protocol

from veilmul_common.errors import InputError

if TYPE_CHECKING:  # `veilmul-server --help` imports this package, and is not to wait for torch
    from torch import Tensor, nn

GROUP = "veilmul.plugins"


@dataclass(frozen=True)
class TorchModel:
    """Any module whose forward takes tensors and returns one, a tuple or a dict of them."""

    module: "nn.Module"
    example: Mapping[str, "Tensor"]
    """Each argument of `forward`, in order."""
    dynamic: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    """Names for the axes that vary: {"x": {0: "batch"}}. The example has 2 or more on each."""
    assets: Mapping[str, bytes] = field(default_factory=dict)
    """Files for the client, such as a vocabulary. The root covers them."""


@dataclass(frozen=True)
class LanguageModel:
    """A transformers model, which the client rebuilds from its config so that `generate` works."""

    model: Any
    task: str
    assets: Mapping[str, bytes] = field(default_factory=dict)


class Plugin(Protocol):
    """A function that loads a model for `veilmul-server publish`."""

    def __call__(self, source: str) -> TorchModel | LanguageModel:
        """`source` is what follows the plugin's name on the command line."""


def find_plugin(name: str) -> Plugin:
    installed = entry_points(group=GROUP)
    if name not in installed.names:
        raise InputError(
            f"there is no plugin {name!r}; installed: {', '.join(sorted(installed.names))}"
        )
    return installed[name].load()
