"""What a bundle tells the client about its inputs and its training.

It comes from an untrusted server, so every field has a type and a bound.
"""

from typing import Annotated, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from veilmul_common.errors import InputError

ASSET = "recipe.json"
MAX_POSITIONS = 1024  # of text or series, and again of an image
MAX_LABELS = 10_000

Name = Annotated[str, Field(min_length=1, max_length=200)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Length = Annotated[int, Field(ge=2, le=MAX_POSITIONS)]


R = TypeVar("R", bound=BaseModel)


class Record(BaseModel):
    """The base of stored settings: frozen, finite, and with no unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class TextInput(Record):
    """A model's text column, and the most positions that a text may fill."""

    column: Name
    length: Length


class ImageInput(Record):
    """A model's column of pictures, and how each is scaled and cut into patches."""

    column: Name
    size: Annotated[int, Field(ge=2, le=512)]
    patch: Annotated[int, Field(ge=1)]
    channels: Literal[1, 3]

    @property
    def positions(self) -> int:
        return (self.size // self.patch) ** 2

    @model_validator(mode="after")
    def _tiles(self) -> Self:
        if self.size % self.patch or self.positions > MAX_POSITIONS:
            raise ValueError(f"patches must tile the image, at most {MAX_POSITIONS} of them")
        return self


class Scaler(Record):
    """One series' scaling: values are clipped to [low, high], and then become z-scores."""

    low: float = -8.0
    high: float = 8.0
    mean: float = 0.0
    deviation: Annotated[float, Field(gt=0)] = 1.0


class SeriesInput(Record):
    """A model's columns of time series, and how many rows it sees at a time."""

    date: Name
    window: Length
    columns: Annotated[dict[Name, Scaler], Field(min_length=1, max_length=64)]


class Spent(Record):
    """The differential privacy budget that training used."""

    epsilon: Annotated[float, Field(ge=0)]
    delta: Annotated[float, Field(gt=0, lt=1)]

    def __str__(self) -> str:
        return f"epsilon {self.epsilon:.3f} at delta {self.delta:g}"


class Recipe(Record):
    """All that a client needs to turn rows into a model's inputs, and to name its outputs."""

    format: Literal[1] = 1
    labels: Annotated[tuple[Name, ...], Field(min_length=2, max_length=MAX_LABELS)]
    salt: Digest
    buckets: Annotated[int, Field(ge=2, le=1 << 20)]
    text: TextInput | None = None
    image: ImageInput | None = None
    series: SeriesInput | None = None
    data_root: Digest
    """Blinded if `privacy` is set: the plain root would tell whether a row was in the data."""
    privacy: Spent | None = None

    @property
    def length(self) -> int:
        """The most positions that text or a series fills."""
        return self.text.length if self.text else self.series.window if self.series else 0

    @property
    def patches(self) -> int:
        return self.image.positions if self.image else 0

    @property
    def columns(self) -> list[str]:
        named = [each.column for each in (self.text, self.image) if each]
        return [self.series.date, *self.series.columns] if self.series else named

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.series) == bool(self.text or self.image):
            raise ValueError("the input must be text, images or both, or else series")
        if len(set(self.labels)) < len(self.labels):
            raise ValueError("a label is repeated")
        return self


def validated(kind: type[R], source: bytes | str | dict[str, object], what: str) -> R:
    """From JSON or from fields. The message names the first fault, and cannot steer a terminal."""
    try:
        if isinstance(source, dict):
            return kind.model_validate(source)
        return kind.model_validate_json(source)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        cause = (f"{place}: " if place else "") + fault["msg"].removeprefix("Value error, ")
        raise InputError(f"{what}: {ascii(cause[:300])[1:-1]}") from None
