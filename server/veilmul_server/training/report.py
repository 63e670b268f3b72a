"""How well a model did: precision, recall, accuracy and F1, as text, JSON and a plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import precision_recall_fscore_support

from veilmul_common.attention.recipe import Spent
from veilmul_common.files import replacing
from veilmul_common.tables import write_figure
from veilmul_common.text import printable
from veilmul_server.training.loop import Epoch
from veilmul_server.training.steps import Indices

FORMAT_VERSION = 1
MEASURES = ("accuracy", "precision", "recall", "f1")

_PLOTTED_LABELS = 12


@dataclass(frozen=True)
class Scores:
    """How well some predictions match their labels.

    Precision, recall and F1 are means over the labels that are true or predicted somewhere.
    """

    rows: int
    accuracy: float
    precision: float
    recall: float
    f1: float
    by_label: dict[str, dict[str, float]]

    @classmethod
    def of(cls, targets: Indices, predicted: Indices, labels: Sequence[str]) -> "Scores":
        found = np.array(precision_recall_fscore_support(targets, predicted, zero_division=0))
        by_label = {
            labels[index]: dict(zip((*MEASURES[1:], "rows"), column.tolist(), strict=True))
            for index, column in zip(np.union1d(targets, predicted), found.T, strict=True)
        }
        precision, recall, f1, _ = found.mean(axis=1).tolist()
        accuracy = float(np.mean(targets == predicted))
        return cls(len(targets), accuracy, precision, recall, f1, by_label)


@dataclass
class TrainingReport:
    """The results of a training run.

    For the model's owner. It is not covered by ε, and no part of it goes into the bundle.
    """

    data_root: str
    privacy: Spent | None
    training_rows: int
    duplicates_dropped: int
    kept_epoch: int
    history: list[Epoch]
    scores: dict[str, Scores] = field(default_factory=dict)
    """For "fold 1" and so on, then "validation", then "test", as far as there are any."""

    def text(self) -> str:
        lines = [
            f"Trained on {self.training_rows:,} rows ({self.duplicates_dropped:,} duplicates "
            f"dropped); kept epoch {self.kept_epoch} of {len(self.history)}.",
            f"Data root: {self.data_root}",
        ]
        if self.privacy:
            lines.append(f"Privacy spent: {self.privacy}.")
        lines.append(f"{'':12}{'rows':>9}" + "".join(f"{name:>11}" for name in MEASURES))
        rows = {n: [s.rows, *(getattr(s, m) for m in MEASURES)] for n, s in self.scores.items()}
        if folds := [row for name, row in rows.items() if name.startswith("fold")]:
            rows["fold mean"] = np.mean(folds, axis=0).tolist()
        for name, (count, *shares) in rows.items():
            lines.append(f"{name:12}{count:9,.0f}" + "".join(f"{x:11.1%}" for x in shares))
        return "\n".join(lines)

    def write(self, path: Path) -> None:
        content: dict[str, Any] = {"format": FORMAT_VERSION, **asdict(self)}
        content["privacy"] = self.privacy and self.privacy.model_dump()
        content["history"] = [epoch._asdict() for epoch in self.history]
        with replacing(path) as draft:
            draft.write_text(json.dumps(content, indent=2) + "\n")

    def plot(self, path: Path) -> None:
        figure = Figure(figsize=(11, 4.2), layout="constrained")
        curves, bars = figure.subplots(1, 2)
        epochs = range(1, len(self.history) + 1)
        training, validation, _ = np.array(self.history, float).T
        curves.plot(epochs, training, ".-", label="training, all terms")
        if not np.isnan(validation).all():
            curves.plot(epochs, validation, ".-", label="validation, cross-entropy")
        curves.axvline(self.kept_epoch, color="grey", linestyle=":", label="kept")
        curves.set(xlabel="epoch", ylabel="loss")
        curves.xaxis.set_major_locator(MaxNLocator(integer=True))
        curves.legend()
        for name, scores in [*self.scores.items()][-1:]:
            worst = sorted(scores.by_label.items(), key=lambda x: x[1]["f1"])[:_PLOTTED_LABELS]
            places = np.arange(len(worst))
            for offset, measure in enumerate(MEASURES[1:], -1):
                values = [each[measure] for _, each in worst]
                bars.barh(places + offset / 4, values, 0.25, label=measure)
            bars.set_yticks(places, [printable(x)[:40] for x, _ in worst], parse_math=False)
            bars.set(xlim=(0, 1), title=f"Weakest labels ({name}: {scores.accuracy:.1%} right)")
            bars.invert_yaxis()
            bars.legend(loc="upper left", bbox_to_anchor=(1, 1))
        write_figure(figure, path, dpi=110)
