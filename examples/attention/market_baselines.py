"""What skip attention is compared with on the S&P 500: the same windows, and the same days."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from public_data import MARKET_COLUMNS, WINDOW
from sklearn.ensemble import RandomForestClassifier
from torch import Tensor, nn

from veilmul_common.attention.series import fit_scaler, z_scores
from veilmul_common.tables import read_table
from veilmul_server.training.report import MEASURES, Scores

LABELS = ("calm", "high")

Array = NDArray[Any]


def measure(train: Path, test: Path, seed: int) -> Iterator[dict[str, Any]]:
    (past, outcomes, _), (later, wanted, today) = _read(train), _read(test)
    scalers = [*map(fit_scaler, past.T)]

    def windows(values: Array) -> Array:
        views = np.lib.stride_tricks.sliding_window_view(values, WINDOW, axis=0)
        return np.array([[*map(z_scores, view, scalers)] for view in views], np.float32)

    x, x_test = windows(past), windows(later)
    forest = RandomForestClassifier(200, min_samples_leaf=5, random_state=seed)
    forest.fit(x.reshape(len(x), -1), outcomes)
    predictions = {
        "always-calm": np.zeros_like(wanted),
        "persistence": today,
        "random-forest": forest.predict(x_test.reshape(len(x_test), -1)),
        "lstm": _lstm(torch.tensor(x), torch.tensor(outcomes), torch.tensor(x_test), seed),
    }
    for name, predicted in predictions.items():
        scores = Scores.of(wanted, predicted, LABELS)
        shares = {each: getattr(scores, each) for each in MEASURES}
        yield {"run": name, **shares, "rows": scores.rows, "high": scores.by_label["high"]}


def _read(path: Path) -> tuple[Array, Array, Array]:
    """The values; and for each whole window, whether the next day and its own last are high."""
    table = read_table(path)
    next_day, today = (
        np.array([*map(LABELS.index, table.texts(table.column(name))[WINDOW - 1 :])])
        for name in ("label", "today")
    )
    return table.numbers([*map(table.column, MARKET_COLUMNS)]), next_day, today


def _lstm(x: Tensor, y: Tensor, x_test: Tensor, seed: int) -> Array:
    """64 units. It keeps the best of 15 epochs on the last tenth of the training days."""
    torch.manual_seed(seed)
    lstm, head = nn.LSTM(len(MARKET_COLUMNS), 64, batch_first=True), nn.Linear(64, len(LABELS))
    optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()], 1e-3)

    def logits(windows: Tensor) -> Tensor:
        return head(lstm(windows.transpose(1, 2))[0][:, -1])

    split, epochs = len(x) * 9 // 10, []
    for _ in range(15):
        for rows in torch.randperm(split - WINDOW).split(64):
            optimizer.zero_grad()
            F.cross_entropy(logits(x[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            loss = F.cross_entropy(logits(x[split:]), y[split:]).item()
            epochs.append((loss, logits(x_test).argmax(1).numpy()))
    return min(epochs, key=lambda epoch: epoch[0])[1]
