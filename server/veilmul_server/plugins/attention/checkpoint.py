"""A trained model in one file, and the plugin that publishes it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import safetensors
import safetensors.torch
import torch

from veilmul_common.attention.hashing import BIN_LEVELS, WORD_FEATURES
from veilmul_common.attention.recipe import ASSET, Recipe, Record, validated
from veilmul_common.attention.samples import Batch
from veilmul_common.errors import InputError
from veilmul_common.files import replacing
from veilmul_common.text import printable
from veilmul_server.plugins import TorchModel
from veilmul_server.plugins.attention.network import Network
from veilmul_server.plugins.attention.presets import Architecture
from veilmul_server.plugins.attention.skip import SkipAttention
from veilmul_server.plugins.attention.user import UserAttention


class _Header(Record):
    format: Literal[1] = 1
    architecture: Architecture
    recipe: Recipe


@dataclass
class Checkpoint:
    """A model's network, with the architecture and recipe that it was built from."""

    architecture: Architecture
    recipe: Recipe
    network: Network

    @classmethod
    def untrained(cls, architecture: Architecture, recipe: Recipe) -> "Checkpoint":
        if architecture.kind == "skip-attention":
            return cls(architecture, recipe, SkipAttention(architecture.preset, recipe))
        network = UserAttention(architecture.preset, recipe, plain=architecture.plain)
        return cls(architecture, recipe, network)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        refusal = f"{printable(path)} is not a checkpoint of `veilmul-server train`"
        try:
            with safetensors.safe_open(path, "pt") as stored:
                header = validated(_Header, (stored.metadata() or {}).get("header", ""), refusal)
            checkpoint = cls.untrained(header.architecture, header.recipe)
            checkpoint.network.load_state_dict(safetensors.torch.load_file(path))
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise InputError(f"{refusal}: {printable(error):.200}") from None
        checkpoint.network.eval()
        return checkpoint

    def write(self, path: Path) -> None:
        header = _Header(architecture=self.architecture, recipe=self.recipe).model_dump_json()
        with replacing(path) as draft:
            safetensors.torch.save_file(self.network.state_dict(), draft, {"header": header})

    def hosted(self) -> TorchModel:
        example = blank_batch(self.recipe, 2)
        dynamic = {name: {0: "batch"} for name in example}
        assets = {ASSET: self.recipe.model_dump_json().encode()}
        return TorchModel(self.network, example, dynamic, assets)


def build(source: str) -> TorchModel:
    """The plugin: `source` is a checkpoint."""
    return Checkpoint.read(Path(source)).hosted()


def blank_batch(recipe: Recipe, count: int) -> Batch:
    """At full length, the only one that is published: a text's own would show in the calls."""
    batch: Batch = {}
    if recipe.length:
        features = len(recipe.series.columns) * BIN_LEVELS if recipe.series else WORD_FEATURES
        ids = torch.arange(count * recipe.length * features) % recipe.buckets
        batch["ids"] = ids.view(count, recipe.length, features)
        batch["privacy"] = torch.zeros(count, recipe.length)
    if image := recipe.image:
        batch["pixels"] = torch.ones(count, image.channels, image.size, image.size)
        batch["patch_privacy"] = torch.zeros(count, image.positions)
    return batch
