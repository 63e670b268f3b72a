"""An example as the user gives it, a sample as a model takes it, and batches of those."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from veilmul_common.arrays import Array
from veilmul_common.attention.hashing import Hasher, Ids, finest_bins
from veilmul_common.attention.images import Pixels, read_image
from veilmul_common.attention.marks import Region, Span, Weights
from veilmul_common.attention.recipe import Recipe, SeriesInput
from veilmul_common.attention.series import Values, z_scores
from veilmul_common.attention.text import split_words
from veilmul_common.errors import InputError

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True, eq=False)
class Example:
    """One thing to classify, as a user gives it, with any marks."""

    text: str | None = None
    marks: Sequence[Span] = ()
    image: Path | str | None = None
    regions: Sequence[Region] = ()
    window: Values | None = None
    """Rows × columns of a series, oldest first, with NaN for a gap."""
    place: str = ""
    """Where it came from, for messages."""

    def __post_init__(self) -> None:
        if not isinstance(self.text, str | None):
            raise InputError(f"text must be a string, got {type(self.text).__name__}")
        for name, kind in (("marks", Span), ("regions", Region)):
            given = getattr(self, name)
            # An iterator would be used up here, and leave what it marks unprotected.
            if not isinstance(given, Sequence) or not all(isinstance(x, kind) for x in given):
                raise InputError(f"{name} must be a list of {kind.__name__}s")


@dataclass(frozen=True, eq=False)
class Sample:
    """An example as a model takes it. The parts that the model does not take are empty."""

    ids: Ids
    weights: Weights
    pixels: Pixels
    patch_weights: Weights


class Encoder:
    """A function from an `Example` to a `Sample`, which follows a recipe."""

    def __init__(self, recipe: Recipe, *, detected: float = 1.0, truncate: bool = False) -> None:
        """`detected` is the strength for what detection finds. A bundle has no say in it."""
        if not 0 <= detected <= 1:
            raise InputError(f"the strength for detected spans must be from 0 to 1, got {detected}")
        self._recipe, self._detected, self._truncate = recipe, detected, truncate
        self.hasher = Hasher(recipe)
        columns = recipe.series.columns if recipe.series else ()
        self._paths = [self.hasher.bin_paths(column) for column in range(len(columns))]

    def __call__(self, example: Example) -> Sample:
        if not isinstance(example, Example):
            raise InputError(f"expected an Example, got {type(example).__name__}")
        try:
            return self._encode(example)
        except InputError as error:
            place = f"{example.place}: " if example.place else ""
            raise InputError(f"{place}{error}") from None

    def _encode(self, example: Example) -> Sample:
        recipe = self._recipe
        for name, wanted in (("text", recipe.text), ("image", recipe.image)):
            if (getattr(example, name) is None) != (wanted is None):
                raise InputError(f"this model {'needs' if wanted else 'takes no'} {name}")
        ids, weights = np.zeros((0, 0), np.int32), np.zeros(0, np.float32)
        pixels, patch_weights = np.zeros(0, np.uint8), weights
        if example.text is not None:
            ids, weights = self._text(example.text, example.marks)
        if recipe.series:
            ids = self._series(np.asarray(example.window, np.float64), recipe.series)
            weights = np.zeros(len(ids), np.float32)
        if recipe.image and example.image:
            pixels, patch_weights = read_image(Path(example.image), recipe.image, example.regions)
        return Sample(ids, weights, pixels, patch_weights)

    def _text(self, text: str, marks: Sequence[Span]) -> tuple[Ids, Weights]:
        words, weights = split_words(text, marks, self._detected)
        length = self._recipe.length
        if len(words) > length and not self._truncate:
            raise InputError(
                f"the text has {len(words):,} words and signs, and the model takes {length}. "
                "With --truncate it reads the first ones only"
            )
        return self.hasher.words(words[:length]), weights[:length]

    def _series(self, window: Values, series: SeriesInput) -> Ids:
        if window.shape != (series.window, len(series.columns)):
            raise InputError(
                f"this model needs a window of {series.window} rows × {len(series.columns)} columns"
            )
        columns = zip(window.T, series.columns.values(), self._paths, strict=True)
        return np.hstack([paths[finest_bins(z_scores(x, scaler))] for x, scaler, paths in columns])


def collate(samples: Sequence[Sample], length: int | None = None) -> Batch:
    """A model's arguments. Text is padded to `length`, or to the longest, under a weight of −∞."""
    first = samples[0]
    batch: dict[str, Array] = {}
    patches, features = len(first.patch_weights), first.ids.shape[1]
    length = (length or max(1, *(len(sample.ids) for sample in samples))) if features else 0
    ids = np.zeros((len(samples), length, features), np.int64)
    privacy = np.full((len(samples), length), -np.inf, np.float32)
    for row, sample in enumerate(samples):
        ids[row, : len(sample.ids)] = sample.ids
        privacy[row, : len(sample.ids)] = sample.weights
    if features:
        batch |= {"ids": ids, "privacy": privacy}
    if patches:
        batch["pixels"] = np.stack([sample.pixels for sample in samples]) / np.float32(127.5) - 1
        batch["patch_privacy"] = np.stack([sample.patch_weights for sample in samples])
    return {name: torch.from_numpy(values) for name, values in batch.items()}
