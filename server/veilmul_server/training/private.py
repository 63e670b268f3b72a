"""DP-SGD: Opacus's ghost clipping and accountant, with randomness from AES under a fresh key.

A torch generator will not do for that: on a CPU it keeps only 32 bits of its seed.
"""

import math
import secrets
import warnings
from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from opacus.accountants import PRVAccountant
from opacus.accountants.utils import get_noise_multiplier
from opacus.grad_sample import GradSampleHooksFastGradientClipping, register_norm_sampler
from opacus.optimizers import DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch import Tensor, nn

from veilmul_common.attention.recipe import Spent
from veilmul_common.attention.samples import collate
from veilmul_common.errors import InputError, VeilmulError
from veilmul_common.protocol.keystream import KEY_BYTES, Keystream
from veilmul_server.plugins.attention.layers import FeatureBag
from veilmul_server.plugins.attention.network import Network
from veilmul_server.training.settings import Settings
from veilmul_server.training.steps import Indices, Labelled, by_length, device_of, on, schedule

CLIP = 1.0
# A fixed sampling rate, and sums in place of means, keep the number of rows out of the bundle.
STEPS_PER_EPOCH = 8

_RATE_FACTOR = 8.0  # batches are large and steps are few
_FAST = ("stem.features", "stem.patches", "head")
_SLOWING = 0.1  # for the others: at the full rate, the noise scrambles the attention layers


def secret_uniform(count: int) -> Tensor:
    """Float64, strictly between 0 and 1."""
    words = Keystream(secrets.token_bytes(KEY_BYTES)).words(1, max(1, count))[0, :count]
    return torch.from_numpy(((words >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52)


def secret_normal(count: int) -> Tensor:
    radii, turns = secret_uniform(count + count % 2).view(2, -1)
    radii, angles = (-2 * radii.log()).sqrt(), 2 * math.pi * turns
    return torch.cat([radii * angles.cos(), radii * angles.sin()])[:count]


def _bag_norms(bag: FeatureBag, inputs: list[Tensor], backprops: Tensor) -> dict[Tensor, Tensor]:
    """Each sample's gradient norm, from the rows that it touches."""
    ids, rows = inputs[0], len(bag.weight)
    owners = torch.arange(len(ids), device=ids.device).view(-1, 1, 1)
    touched, places = (owners * rows + ids).unique(return_inverse=True)
    gradients = backprops.new_zeros(len(touched), backprops.shape[2])
    for feature in places.flatten(0, 1).T:
        gradients.index_add_(0, feature, backprops.flatten(0, 1))
    squares = backprops.new_zeros(len(ids)).index_add(0, touched // rows, gradients.square().sum(1))
    return {bag.weight: squares.sqrt() / ids.shape[2]}


register_norm_sampler(FeatureBag)(_bag_norms)


class _Optimizer(DPOptimizerFastGradientClipping):  # type: ignore[misc]
    """Opacus's optimiser, with our noise in place of torch's."""

    noised_steps = 0

    def noisy_step(self) -> None:
        """`step`, which must have called `add_noise`. A later Opacus might call its own instead."""
        before = self.noised_steps
        self.step()
        if self.noised_steps != before + 1:
            raise VeilmulError("this version of Opacus did not take Veilmul's noise; use another")

    def add_noise(self) -> None:
        self.noised_steps += 1
        # Added in float64 and then rounded, so the gaps between floats say nothing of the sum.
        for weight in self.params:
            noise = secret_normal(weight.numel()).view_as(weight).to(weight.device)
            weight.grad = (weight.summed_grad + noise * self.noise_multiplier * CLIP).float()


class PrivateSteps:
    """Training steps with differential privacy.

    No dropout and no augmentation: the noise regularises, and mixing would join rows.
    """

    per_epoch = STEPS_PER_EPOCH

    def __init__(self, network: Network, data: Labelled, settings: Settings) -> None:
        self._network, self._data, self._settings = network, data, settings
        steps = settings.epochs * self.per_epoch
        self.noise_multiplier = _noise_multiplier(settings, steps)
        self._accountant = PRVAccountant()
        for layer in network.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0
        # Their gradient would take most of the clipping bound, and their noise drown the words.
        network.get_submodule("stem.positions").requires_grad_(False)
        self._weights = {
            n: weight for n, weight in network.named_parameters() if weight.requires_grad
        }
        self._hooks = GradSampleHooksFastGradientClipping(
            network, max_grad_norm=CLIP, loss_reduction="sum"
        )
        rate = settings.learning_rate or _RATE_FACTOR * settings.architecture.preset.learning_rate
        groups = [
            {"params": [weight], "lr": rate if name.startswith(_FAST) else rate * _SLOWING}
            for name, weight in self._weights.items()
        ]
        adam = torch.optim.Adam(groups, fused=True)
        self._schedule = schedule(adam, steps)
        self._optimizer = _Optimizer(
            adam,
            noise_multiplier=self.noise_multiplier,
            max_grad_norm=CLIP,
            expected_batch_size=None,
            loss_reduction="sum",
        )

    def epoch(self) -> Iterator[float]:
        """Takes each step, and yields its loss."""
        self._network.train()
        rate = 1 / self.per_epoch
        for _ in range(self.per_epoch):
            drawn = np.flatnonzero(secret_uniform(len(self._data.samples)).numpy() < rate)
            loss = self.clip_and_sum(drawn)
            self._optimizer.noisy_step()  # also when nothing was drawn
            self._schedule.step()
            self._accountant.step(noise_multiplier=self.noise_multiplier, sample_rate=rate)
            yield loss

    def clip_and_sum(self, drawn: Indices) -> float:
        """Leave the sum of the rows' clipped gradients in `grad`, and return their mean loss."""
        network, data, device = self._network, self._data, device_of(self._network)
        sums, total = [torch.zeros_like(weight) for weight in self._weights.values()], 0.0
        for indices in by_length(data.samples, drawn, self._settings.batch_size):
            batch = on(device, collate([data.samples[at] for at in indices]))
            targets = torch.from_numpy(data.targets[indices]).to(device)
            losses = network.losses(batch, targets, self._settings.loss_weights)
            with warnings.catch_warnings(action="ignore"):  # that ids have no gradient
                DPTensorFastGradientClipping(self._hooks, self._optimizer, losses, "sum").backward()
            for summed, weight in zip(sums, self._weights.values(), strict=True):
                summed += cast(Tensor, weight.grad)
            total += losses.sum().item()
        self._optimizer.zero_grad()
        for summed, weight in zip(sums, self._weights.values(), strict=True):
            weight.grad = summed
        return total / max(1, len(drawn))

    def spent(self) -> Spent | None:
        delta = self._settings.delta
        with warnings.catch_warnings(action="ignore"):  # about the orders that it tries
            return Spent(epsilon=max(0, self._accountant.get_epsilon(delta)), delta=delta)


def _noise_multiplier(settings: Settings, steps: int) -> float:
    try:
        with warnings.catch_warnings(action="ignore"):
            return get_noise_multiplier(
                target_epsilon=settings.epsilon,
                target_delta=settings.delta,
                sample_rate=1 / STEPS_PER_EPOCH,
                steps=steps,
                accountant="prv",
            )
    except (ValueError, RuntimeError) as error:
        raise InputError(f"no noise meets that --epsilon and --delta: {error}") from None
