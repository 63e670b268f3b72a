"""The attention models' sizes and loss weights. Free of torch, so that `--help` is quick."""

from typing import Literal

from veilmul_common.attention.recipe import Record

Kind = Literal["user-attention", "skip-attention"]
Size = Literal["small", "paper"]

HEAD_WIDTH = 64


class Preset(Record):
    """A model's sizes, and the batch size and learning rate that suit them."""

    layers: int
    width: int
    feed_forward: int
    buckets: int = 1 << 14
    length: int = 128
    image_size: int = 32
    patch: int = 4
    batch: int = 64
    learning_rate: float = 1e-3


PRESETS: dict[tuple[Kind, Size], Preset] = {
    ("user-attention", "small"): Preset(layers=2, width=128, feed_forward=256, learning_rate=2e-3),
    ("user-attention", "paper"): Preset(
        layers=12,
        width=512,
        feed_forward=2048,
        buckets=1 << 15,
        length=512,
        image_size=224,
        patch=16,
        batch=8,
        learning_rate=2e-4,
    ),
    ("skip-attention", "small"): Preset(layers=3, width=128, feed_forward=256, learning_rate=2e-3),
    ("skip-attention", "paper"): Preset(layers=3, width=256, feed_forward=512),
}
DEFAULT_SIZES: dict[Kind, Size] = {"user-attention": "small", "skip-attention": "paper"}


class Architecture(Record):
    """All that decides the shape of a network, apart from its recipe."""

    kind: Kind
    preset: Preset
    plain: bool = False
    """For comparison: attention that leaves out padding, and knows no other privacy weights."""


class LossWeights(Record):
    """How much each term counts in the training loss."""

    classification: float = 1.0
    privacy: float = 0.1
    attention: float = 0.01
    skip: float = 0.3
