"""Finding the weights of a module that a server could hold, and guessing which go together."""

import itertools
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor, nn

Kind = Literal["dense", "convolution", "recurrent"]

# Siblings with these names almost always read the same input. A wrong guess costs only time.
_SHARING_NAMES = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("q", "k", "v"),
    ("gate_proj", "up_proj"),
    ("wi_0", "wi_1"),
)


@dataclass(eq=False)
class Site:
    """One weight. `names` has its path in each layer that multiplies by it."""

    weight: Tensor
    kind: Kind
    flipped: bool = False  # stored as (inputs, outputs)
    groups: int = 1
    bias: Tensor | None = None
    names: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0].removesuffix(".weight")

    @property
    def matrix(self) -> Tensor:
        """With a row for each output; a kernel's rows are ordered by tap and then by channel."""
        weight = self.weight.detach()
        if self.kind == "convolution":
            return weight.movedim(1, -1).flatten(1)
        return weight.T if self.flipped else weight

    @property
    def outputs(self) -> int:
        return self.weight.shape[self.flipped]

    @property
    def inputs(self) -> int:
        return self.weight.numel() // self.outputs


def find_sites(module: nn.Module) -> list[Site]:
    sites: dict[int, Site] = {}
    for path, layer in module.named_modules(remove_duplicate=False):
        for name, weight in layer.named_parameters(recurse=False, remove_duplicate=False):
            if site := _site(layer, name, weight):
                sites.setdefault(id(weight), site).names.append(f"{path}.{name}".lstrip("."))
    return list(sites.values())


def guess_stacks(sites: list[Site]) -> list[list[Site]]:
    """Weights that probably share an input."""
    by_name = {site.names[0]: site for site in sites if site.kind == "dense"}
    stacks = []
    for name in by_name:
        parent, dot, layer = name.removesuffix(".weight").rpartition(".")
        guesses = [
            [f"{parent}{dot}{n}.weight" for n in ns] for ns in _SHARING_NAMES if ns[0] == layer
        ]
        for names in [*guesses, [name, f"{name}_reverse"]]:
            stack = [by_name[each] for each in names if each in by_name]
            if len(stack) == len(names) and len({site.inputs for site in stack}) == 1:
                stacks.append(stack)
    return stacks


def guess_chains(module: nn.Module, sites: list[Site]) -> list[list[Site]]:
    """Runs of linear layers in a Sequential, with nothing at work between them."""
    by_weight = {id(site.weight): site for site in sites if len(site.names) == 1}
    chains = []
    for sequence in filter(lambda layer: type(layer) is nn.Sequential, module.modules()):
        steps = [step for step in sequence.children() if not _does_nothing(step)]
        found = [by_weight.get(id(s.weight)) if type(s) is nn.Linear else None for s in steps]
        for _, run in itertools.groupby(found, bool):
            if len(chain := [site for site in run if site]) > 1:
                chains.append(chain)
    return chains


def _does_nothing(layer: nn.Module) -> bool:
    return type(layer) is nn.Identity or (type(layer) is nn.Dropout and not layer.training)


def _site(layer: nn.Module, name: str, weight: Tensor) -> Site | None:
    plain = type(weight) is nn.Parameter and weight.is_floating_point()
    if not plain or weight.dim() < 2 or not weight.numel():
        return None
    bias = getattr(layer, "bias", None)
    if name == "weight" and isinstance(layer, nn.Linear):
        return Site(weight, "dense", bias=bias)
    if name == "weight" and type(layer).__name__ == "Conv1D":  # transformers' own linear layer
        return Site(weight, "dense", flipped=True, bias=bias)
    if name == "weight" and isinstance(layer, nn.Conv1d | nn.Conv2d):
        return Site(weight, "convolution", groups=layer.groups)
    if name.endswith("proj_weight") and isinstance(layer, nn.MultiheadAttention):
        return Site(weight, "dense")
    if name.startswith("weight_") and isinstance(layer, nn.LSTM | nn.GRU):
        return Site(weight, "dense" if name.startswith("weight_ih") else "recurrent")
    return None


def replace_weight(module: nn.Module, name: str, weight: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(path), attribute, nn.Parameter(weight, requires_grad=False))
