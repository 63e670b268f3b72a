"""Classifying with a hosted user-attention or skip-attention model. Needs the [attention] extra."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from veilmul.client import Client
from veilmul.secret.pads.catalog import PadChoice
from veilmul.support.progress import progress
from veilmul_common.attention.marks import Region, Span
from veilmul_common.attention.recipe import ASSET, Recipe, validated
from veilmul_common.attention.samples import Encoder, Example, collate
from veilmul_common.errors import InputError
from veilmul_common.models.faults import deferred_errors, note_fault
from veilmul_common.protocol.shapes import bucket

__all__ = ["Classifier", "Example", "Region", "Span"]

_POSITIONS_AT_ONCE = 4096


class Classifier:
    """A hosted attention model that gives each example's probability for each label.

    The server learns how many examples there are (rounded up, at level 3), but not their lengths or
    marks: each one is padded to the model's full length.
    """

    def __init__(
        self, client: Client, name: str, *, root: str | None = None, pads: PadChoice = "auto"
    ) -> None:
        self._level, self._model = client.level, client.model(name, root=root, pads=pads)
        if ASSET not in self._model.assets:
            raise InputError(f"{name!r} was not made by `veilmul-server train`")
        self.recipe = validated(Recipe, self._model.assets[ASSET], f"{name!r} has a bad recipe")

    def probabilities(
        self, examples: Iterable[Example], *, detected: float = 1.0, truncate: bool = False
    ) -> NDArray[np.float32]:
        """Examples × `recipe.labels`.

        Args:
            detected: the strength of the mark on card numbers, IBANs, e-mail addresses and phone
                numbers. 1 removes them, and 0 leaves them be.
            truncate: read the start of a text that is too long, rather than refuse it.
        """
        recipe = self.recipe
        # All are encoded before the first call, so that timing tells nothing of any one of them.
        samples = [*map(Encoder(recipe, detected=detected, truncate=truncate), examples)]
        count = len(samples)
        found = np.zeros((count, len(recipe.labels)), np.float32)
        step = max(1, _POSITIONS_AT_ONCE // (1 + recipe.patches + recipe.length))
        if self._level == 3 and count:
            samples += samples[:1] * (bucket(count) - count)  # or the last batch would show it
            step = bucket(step // 2 + 1)  # a size that needs no rounding up
        with progress("Predicting", len(samples)) as advance, deferred_errors(), torch.no_grad():
            for start in range(0, len(samples), step):
                batch, wanted = samples[start : start + step], found[start : start + step]
                try:
                    logits = self._model(**collate(batch, recipe.length))
                    wanted[:] = _shares(logits, len(batch), len(recipe.labels))[: len(wanted)]
                except InputError as error:  # stopping would show a hostile model's server where
                    note_fault(str(error))
                advance(len(batch))
        return found


def _shares(logits: object, *shape: int) -> NDArray[np.float32]:
    if not isinstance(logits, torch.Tensor) or logits.shape != shape or not logits.isfinite().all():
        raise InputError("the model does not give one finite score for each of its labels")
    return logits.float().softmax(1).numpy()
