"""What a training run is asked to do. Each field is an option of `veilmul-server train`."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from veilmul_common.attention.recipe import Record
from veilmul_server.plugins.attention.presets import (
    DEFAULT_SIZES,
    PRESETS,
    Architecture,
    Kind,
    LossWeights,
    Size,
)

_USUAL = LossWeights()


def _option(default: object, meaning: str, **bounds: Any) -> Any:
    return Field(default, description=meaning, **bounds)


class Settings(Record):
    """The options of a training run."""

    model: Kind
    preset: Size | None = _option(None, "By default small for user-attention, paper for skip.")
    label: str = _option("label", "The column to learn.")
    labels: Path | None = _option(None, "A table with that column, which lists the labels.")
    text: str | None = _option(None, "A column of text.")
    length: int | None = _option(None, "The most words and signs in a text.", ge=2)
    truncate: bool = _option(False, "Cut a longer text short, rather than refuse it.")
    synonyms: Path | None = _option(None, "A table of word and synonym, for augmenting text.")
    image: str | None = _option(None, "A column of picture files, relative to the table.")
    image_size: int | None = _option(None, "The side that pictures are scaled to.", ge=2)
    patch: int | None = _option(None, "The side of a patch.", ge=1)
    grey: bool = _option(False, "Read pictures without colour.")
    series: list[str] = _option([], "A column of numbers over time. Repeat it for each one.")
    date: str = _option("date", "The column that orders a series.")
    window: int = _option(20, "How many rows of a series the model sees.")
    epochs: int = _option(20, "The most passes over the data.", ge=1, le=10_000)
    patience: int = _option(10, "Stop after so many epochs without a gain in validation.", ge=1)
    batch: int | None = _option(None, "Rows a step; with --epsilon, rows in memory at once.", ge=1)
    learning_rate: float | None = _option(None, "By default the preset's.", gt=0)
    validation: float = _option(0.1, "The share of rows that is held out.", ge=0, le=0.5)
    folds: int | None = _option(None, "Also cross-validate; walk forward for series.", ge=2, le=20)
    test: Path | None = _option(None, "A labelled table to score at the end.")
    augment: bool = _option(True, "Vary texts and pictures at random.")
    plain: bool = _option(False, "Plain attention in place of user attention, for comparison.")
    label_weight: float = _option(_USUAL.classification, "Of the cross-entropy.", gt=0)
    privacy_weight: float = _option(_USUAL.privacy, "Of the uni-loss's privacy term.", ge=0)
    attention_weight: float = _option(_USUAL.attention, "Of the uni-loss's attention term.", ge=0)
    skip_weight: float = _option(_USUAL.skip, "Of the skip loss's lower layers.", ge=0)
    epsilon: float | None = _option(None, "Train with DP-SGD, to this ε.", ge=0.2, le=50)
    delta: float = _option(1e-5, "The δ that goes with it.", ge=1e-10, le=1e-2)
    seed: int | None = _option(None, "Makes a run repeatable.", ge=0)
    precision: Literal["float32", "bfloat16"] = _option(
        "float32", "bfloat16 is quicker on GPUs and recent CPUs, and slower on older ones."
    )

    @property
    def architecture(self) -> Architecture:
        preset = PRESETS[self.model, self.preset or DEFAULT_SIZES[self.model]]
        return Architecture(kind=self.model, preset=preset, plain=self.plain)

    @property
    def batch_size(self) -> int:
        return self.batch or self.architecture.preset.batch

    @property
    def loss_weights(self) -> LossWeights:
        return LossWeights(
            classification=self.label_weight,
            privacy=self.privacy_weight,
            attention=self.attention_weight,
            skip=self.skip_weight,
        )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        private = self.epsilon is not None
        faults = {
            "name the input: --text, --image or both, or else --series": bool(self.series)
            == bool(self.text or self.image),
            "--plain is for user-attention": self.plain and self.model != "user-attention",
            "--synonyms is for --text": self.synonyms and not self.text,
            "with --validation 0, give --test or --folds, or there is nothing to report on": not (
                self.validation or self.test or self.folds
            ),
            "--epsilon needs --labels, a public list: one found in the data would give rows away": (
                private and not self.labels
            ),
            "--epsilon is not for --series: a row is in many windows and in the scalers": (
                private and self.series
            ),
            "--epsilon takes no --seed: its randomness must be secret": (
                private and self.seed is not None
            ),
            "--epsilon needs float32, in which the clipping bound holds": (
                private and self.precision != "float32"
            ),
        }
        for message, is_fault in faults.items():
            if is_fault:
                raise ValueError(message)
        return self
