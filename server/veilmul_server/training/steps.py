"""An epoch of ordinary training, and running a model over samples."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from veilmul_common.attention.recipe import Recipe, Spent
from veilmul_common.attention.samples import Batch, Sample, collate
from veilmul_server.plugins.attention.network import Network
from veilmul_server.training.augmentation import (
    Synonyms,
    jitter,
    mark_at_random,
    mix_images,
    vary_text,
)
from veilmul_server.training.settings import Settings

Indices = NDArray[np.int64]

_WARM_UP = 0.08  # of all steps
_SORTED_BATCHES = 20


class Labelled(NamedTuple):
    """Encoded samples and the number of each one's label."""

    samples: list[Sample]
    targets: Indices


class Steps:
    """Ordinary training steps, with dropout and augmentation."""

    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        data: Labelled,
        settings: Settings,
        synonyms: Synonyms,
    ) -> None:
        self._network, self._recipe, self._data, self._settings = network, recipe, data, settings
        self._synonyms, self._rng = synonyms, np.random.default_rng(settings.seed)
        self.per_epoch = math.ceil(len(data.samples) / settings.batch_size)
        rate = settings.learning_rate or settings.architecture.preset.learning_rate
        self._optimizer = torch.optim.AdamW(network.parameters(), rate, fused=True)
        self._schedule = schedule(self._optimizer, settings.epochs * self.per_epoch)

    def epoch(self) -> Iterator[float]:
        """Takes each step, and yields its loss."""
        network, settings = self._network.train(), self._settings
        device, halved = device_of(network), settings.precision == "bfloat16"
        for indices in self._batches():
            batch, targets = self._varied(indices)
            with torch.autocast(device.type, torch.bfloat16, enabled=halved):
                losses = network.losses(
                    on(device, batch), targets.to(device), settings.loss_weights
                )
            self._optimizer.zero_grad()
            losses.mean().backward()
            self._optimizer.step()
            self._schedule.step()
            yield losses.mean().item()

    def spent(self) -> Spent | None:
        return None

    def _batches(self) -> list[Indices]:
        """Shuffled, but of like lengths, which saves most of the padding."""
        samples, size = self._data.samples, self._settings.batch_size
        batches = []
        for run in pieces(self._rng.permutation(len(samples)), size * _SORTED_BATCHES):
            batches += by_length(samples, run, size)
        return [batches[at] for at in self._rng.permutation(len(batches))]

    def _varied(self, indices: Indices) -> tuple[Batch, Tensor]:
        recipe, rng, augment = self._recipe, self._rng, self._settings.augment
        samples = [self._data.samples[at] for at in indices]
        targets = F.one_hot(torch.from_numpy(self._data.targets[indices]), len(recipe.labels))
        if augment and recipe.text:
            samples = [vary_text(each, self._synonyms, recipe.length, rng) for each in samples]
        if augment and not recipe.series:
            samples = [mark_at_random(each, rng) for each in samples]
        batch, shares = collate(samples), targets.float()
        # A picture that has moved no longer fits its regions, nor a mixed one its text.
        has_regions = any(self._data.samples[at].patch_weights.any() for at in indices)
        if augment and recipe.image and not has_regions:
            batch["pixels"] = jitter(batch["pixels"], rng)
            if not recipe.text:
                batch["pixels"], shares = mix_images(batch["pixels"], shares, rng)
        return batch, shares


def schedule(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LambdaLR:
    """A short warm-up, and then down in a line to nothing."""
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (_WARM_UP * steps), 1 - step / steps)
    )


def logits_of(network: Network, samples: Sequence[Sample], size: int = 64) -> Tensor:
    """In float32, as a client computes them."""
    device, batches = device_of(network.eval()), by_length(samples, np.arange(len(samples)), size)
    with torch.no_grad():
        found = [network(**on(device, collate([samples[at] for at in each]))) for each in batches]
    return torch.cat(found).cpu()[np.concatenate(batches).argsort()]


def by_length(samples: Sequence[Sample], indices: Indices, size: int) -> list[Indices]:
    lengths = [len(samples[at].ids) for at in indices]
    return pieces(indices[np.argsort(lengths, kind="stable")], size)


def pieces(indices: Indices, size: int) -> list[Indices]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def device_of(network: Network) -> torch.device:
    return next(network.parameters()).device


def on(device: torch.device, batch: Batch) -> Batch:
    return {name: values.to(device) for name, values in batch.items()}
