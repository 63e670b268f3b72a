"""A labelled file, and the recipe that it gives."""

import secrets
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from veilmul_common.attention.hashing import Hasher
from veilmul_common.attention.recipe import MAX_LABELS, Recipe, validated
from veilmul_common.attention.rows import read_examples
from veilmul_common.attention.samples import Encoder, Example, Sample
from veilmul_common.attention.series import fit_scaler
from veilmul_common.attention.text import split_words
from veilmul_common.errors import InputError
from veilmul_common.tables import Spelling, Table, name_key, read_table
from veilmul_common.tables.names import listed, quoted
from veilmul_server.training.augmentation import Synonyms
from veilmul_server.training.settings import Settings
from veilmul_server.training.steps import Indices, Labelled


@dataclass(frozen=True)
class Dataset:
    """The labelled examples of one table."""

    examples: list[Example]
    targets: Indices
    encoded: list[Sample] | None
    """None for series, whose encoding depends on the rows that its scalers are fitted to."""
    duplicates: int = 0

    @classmethod
    def read(cls, table: Table, folder: Path, recipe: Recipe, settings: Settings) -> "Dataset":
        column = table.column(settings.label)
        # The latest rows of a series often have no outcome yet.
        cells = table.texts(column, required=not recipe.series)
        known = {name_key(label): index for index, label in enumerate(recipe.labels)}
        examples = {r: e for r, e in read_examples(table, recipe, folder).items() if cells[r]}
        if not examples:
            raise InputError(f"{table.place()}: no row has both a label and a whole window")
        for row in examples:
            if name_key(cells[row]) not in known:
                raise InputError(
                    f"{table.place(row, column)}: {quoted(cells[row])} is not among the labels "
                    f"{listed(recipe.labels)}"
                )
        targets = np.array([known[name_key(cells[row])] for row in examples])
        encode = Encoder(recipe, truncate=settings.truncate)
        encoded = None if recipe.series else [*map(encode, examples.values())]
        return cls([*examples.values()], targets, encoded)

    def __len__(self) -> int:
        return len(self.examples)

    def without_duplicates(self) -> "Dataset":
        """Rows with one label that are the same once cleaned would otherwise straddle a split."""
        if self.encoded is None:
            return self
        firsts: dict[object, int] = {}
        for at, (sample, target) in enumerate(zip(self.encoded, self.targets, strict=True)):
            firsts.setdefault((target, *(part.tobytes() for part in vars(sample).values())), at)
        kept = [*firsts.values()]
        examples, encoded = [self.examples[at] for at in kept], [self.encoded[at] for at in kept]
        return Dataset(examples, self.targets[kept], encoded, len(self) - len(kept))

    def fitted(self, recipe: Recipe, rows: Indices) -> Recipe:
        """The recipe with scalers that have seen only these rows."""
        if not recipe.series:
            return recipe
        windows = [np.asarray(self.examples[at].window) for at in rows]
        values = np.vstack([windows[0][:-1], *(window[-1] for window in windows)])
        scalers = {}
        for name, column in zip(recipe.series.columns, values.T, strict=True):
            if np.isnan(column).all():
                raise InputError(f"the column {quoted(name)} has no numbers in the training rows")
            scalers[name] = fit_scaler(column)
        series = recipe.series.model_copy(update={"columns": scalers})
        return recipe.model_copy(update={"series": series})

    def labelled(self, recipe: Recipe, rows: Indices) -> Labelled:
        if self.encoded is not None:
            return Labelled([self.encoded[at] for at in rows], self.targets[rows])
        encode = Encoder(recipe)
        return Labelled([encode(self.examples[at]) for at in rows], self.targets[rows])


def read_labelled(path: Path, settings: Settings, spelling: Spelling) -> Table:
    inputs = [*filter(None, (settings.text, settings.image)), *settings.series]
    if name_key(settings.label) in map(name_key, inputs):
        raise InputError(f"the label {quoted(settings.label)} cannot be an input as well")
    return read_table(path, [settings.label, *inputs], spelling)


def first_recipe(table: Table, root: str, settings: Settings, spelling: Spelling) -> Recipe:
    """Nothing in it but the root comes from the rows, if the labels are listed apart."""
    preset = settings.architecture.preset
    source = read_table(settings.labels, [settings.label], spelling) if settings.labels else table
    spellings = {name_key(x): x for x in reversed(source.texts(source.column(settings.label))) if x}
    if not 2 <= len(spellings) <= MAX_LABELS:
        raise InputError(
            f"{source.place()}: expected 2 to {MAX_LABELS:,} labels, found {len(spellings):,}"
        )
    seeded = np.random.default_rng(settings.seed).bytes
    fields: dict[str, object] = {
        "labels": sorted(spellings.values()),
        "salt": (secrets.token_bytes if settings.seed is None else seeded)(32).hex(),
        "buckets": preset.buckets,
        "data_root": root,
    }
    if settings.text:
        fields["text"] = {"column": settings.text, "length": settings.length or preset.length}
    if settings.image:
        fields["image"] = {
            "column": settings.image,
            "size": settings.image_size or preset.image_size,
            "patch": settings.patch or preset.patch,
            "channels": 1 if settings.grey else 3,
        }
    if settings.series:
        columns: dict[str, object] = {name: {} for name in settings.series}
        fields["series"] = {"date": settings.date, "window": settings.window, "columns": columns}
    return validated(Recipe, fields, "the options do not fit")


def read_synonyms(path: Path, recipe: Recipe, spelling: Spelling) -> Synonyms:
    table, hasher = read_table(path, ["word", "synonym"], spelling), Hasher(recipe)
    columns = (table.texts(table.column(name), required=True) for name in ("word", "synonym"))
    others: dict[str, list[str]] = {}
    for row, pair in enumerate(zip(*columns, strict=True)):
        word, synonym = (split_words(cell)[0] for cell in pair)
        if len(word) != 1 or len(synonym) != 1:
            raise InputError(f"{table.place(row)}: expected one word in each cell")
        others.setdefault(word[0], []).extend(synonym)
    return {hasher.words([word]).tobytes(): hasher.words(each) for word, each in others.items()}
