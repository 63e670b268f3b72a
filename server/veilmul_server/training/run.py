"""From a labelled file to a trained model and its report."""

import secrets
from pathlib import Path

import numpy as np

from veilmul_common.errors import InputError
from veilmul_common.seals import Seal
from veilmul_common.tables import Spelling
from veilmul_server.plugins.attention.checkpoint import Checkpoint
from veilmul_server.training import splits
from veilmul_server.training.dataset import Dataset, first_recipe, read_labelled, read_synonyms
from veilmul_server.training.loop import Fit, fit
from veilmul_server.training.report import Scores, TrainingReport
from veilmul_server.training.settings import Settings
from veilmul_server.training.steps import Indices, logits_of


class Training:
    """One training run.

    Making one reads and checks every input, so that a slip shows before the long part.
    """

    def __init__(self, path: Path, settings: Settings, spelling: Spelling | None = None) -> None:
        self._settings, spelling = settings, spelling or Spelling()
        table = read_labelled(path, settings, spelling)
        self.seal = Seal.of(table, path.parent, settings.image)
        if settings.epsilon is not None:
            if settings.labels and settings.labels.resolve() == path.resolve():
                raise InputError("with --epsilon, --labels must be a public list, not the data")
            self.seal = self.seal.model_copy(update={"blinding_key": secrets.token_hex(32)})
        self._recipe = first_recipe(table, self.seal.public_root, settings, spelling)
        self._data = Dataset.read(table, path.parent, self._recipe, settings).without_duplicates()
        self._test = None
        if settings.test:
            tested = read_labelled(settings.test, settings, spelling)
            self._test = Dataset.read(tested, settings.test.parent, self._recipe, settings)
        words = settings.synonyms
        self._synonyms = read_synonyms(words, self._recipe, spelling) if words else {}
        targets = self._data.targets
        self._split = splits.hold_out(np.arange(len(targets)), targets, settings)
        # A fold stops early on rows of its own, never on those that it is scored on.
        self._folds = [
            (splits.hold_out(rest, targets, settings), scored)
            for rest, scored in splits.folds(targets, settings)
        ]

    def run(self, checkpoint: Path | None = None) -> tuple[Checkpoint, TrainingReport]:
        data, (training, validation) = self._data, self._split
        model, history, kept_epoch = self._fit(self._split, "Training", checkpoint)
        report = TrainingReport(
            data_root=self.seal.root,
            privacy=model.recipe.privacy,
            training_rows=len(training),
            duplicates_dropped=data.duplicates,
            kept_epoch=kept_epoch,
            history=history,
        )
        for number, (split, scored) in enumerate(self._folds, 1):
            fold = self._fit(split, f"Fold {number}", None)
            report.scores[f"fold {number}"] = _scores(fold.model, data, scored)
        if len(validation):
            report.scores["validation"] = _scores(model, data, validation)
        if self._test:
            report.scores["test"] = _scores(model, self._test, np.arange(len(self._test)))
        return model, report

    def _fit(self, split: splits.Split, title: str, checkpoint: Path | None) -> Fit:
        recipe = self._data.fitted(self._recipe, split[0])
        training, validation = (self._data.labelled(recipe, rows) for rows in split)
        return fit(
            recipe,
            training,
            validation,
            self._settings,
            synonyms=self._synonyms,
            title=title,
            checkpoint=checkpoint,
        )


def _scores(model: Checkpoint, data: Dataset, rows: Indices) -> Scores:
    samples, targets = data.labelled(model.recipe, rows)
    predicted = logits_of(model.network, samples).argmax(1).numpy()
    return Scores.of(targets, predicted, model.recipe.labels)
