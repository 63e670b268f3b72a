"""Fitting one model: epochs, early stopping and checkpoints."""

import copy
import math
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import Progress

from veilmul_common.attention.recipe import Recipe
from veilmul_common.errors import VeilmulError
from veilmul_server.plugins.attention.checkpoint import Checkpoint
from veilmul_server.training.augmentation import Synonyms
from veilmul_server.training.private import PrivateSteps
from veilmul_server.training.settings import Settings
from veilmul_server.training.steps import Labelled, Steps, logits_of


class Epoch(NamedTuple):
    """The losses and accuracy after one epoch."""

    training_loss: float
    validation_loss: float | None
    validation_accuracy: float | None


class Fit(NamedTuple):
    """A trained model, and the epochs that led to it."""

    model: Checkpoint
    history: list[Epoch]
    kept_epoch: int


def fit(
    recipe: Recipe,
    training: Labelled,
    validation: Labelled,
    settings: Settings,
    *,
    synonyms: Synonyms,
    title: str,
    checkpoint: Path | None = None,
) -> Fit:
    """Keeps the epoch with the least validation loss. With DP it keeps the last: a choice made on
    the validation rows would tell of them, and ε does not cover that."""
    torch.manual_seed(int(np.random.default_rng(settings.seed).integers(2**63)))
    model = Checkpoint.untrained(settings.architecture, recipe)
    network = model.network.to("cuda" if torch.cuda.is_available() else "cpu")
    private = settings.epsilon is not None
    steps = (
        PrivateSteps(network, training, settings)
        if private
        else Steps(network, recipe, training, settings, synonyms)
    )
    history: list[Epoch] = []
    least, kept_epoch, kept = math.inf, 0, network.state_dict()
    shown = sys.stderr.isatty()
    with Progress(console=Console(stderr=True), transient=True, disable=not shown) as bar:
        task = bar.add_task(title, total=settings.epochs * steps.per_epoch)
        for number in range(1, settings.epochs + 1):
            losses = []
            for loss in steps.epoch():
                if not math.isfinite(loss):
                    raise VeilmulError("training has diverged. Lower --learning-rate")
                losses.append(loss)
                bar.advance(task)
            history.append(epoch := _judged(model, validation, float(np.mean(losses))))
            if private or epoch.validation_loss is None or epoch.validation_loss < least:
                least, kept_epoch = epoch.validation_loss or 0.0, number
                kept = copy.deepcopy(network.state_dict())
                model.recipe = recipe.model_copy(update={"privacy": steps.spent()})
                if checkpoint:
                    model.write(checkpoint)
            print(f"{title}, epoch {number}: {_summary(epoch)}", file=sys.stderr)
            if number - kept_epoch >= settings.patience:
                break
    # A new network, since Opacus leaves its hooks on the one that it trained.
    final = Checkpoint.untrained(settings.architecture, model.recipe)
    final.network.load_state_dict(kept, assign=True)
    final.network.eval()
    return Fit(final, history, kept_epoch)


def _judged(model: Checkpoint, validation: Labelled, training_loss: float) -> Epoch:
    if not validation.samples:
        return Epoch(training_loss, None, None)
    logits, targets = logits_of(model.network, validation.samples), torch.tensor(validation.targets)
    accuracy = (logits.argmax(1) == targets).double().mean().item()
    return Epoch(training_loss, F.cross_entropy(logits, targets).item(), accuracy)


def _summary(epoch: Epoch) -> str:
    text = f"loss {epoch.training_loss:.3f}"
    if epoch.validation_loss is None:
        return text
    return f"{text}; validation {epoch.validation_loss:.3f}, {epoch.validation_accuracy:.1%} right"
