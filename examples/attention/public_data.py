"""Public data that comes in packages, written as a user would have it."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from veilmul_common.tables import write_table

MARKET_COLUMNS = ["return", "log range", "volume change"]
TEST_FROM = "2014-01-01"
WINDOW = 20


def write_digits(folder: Path) -> tuple[Path, Path]:
    """UCI's handwritten digits (Alpaydin and Kaynak, 1998): 1,437 to train on and 360 to test."""
    digits = load_digits()
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    names = [f"pictures/{number}.png" for number in range(len(digits.images))]
    for name, picture in zip(names, digits.images, strict=True):
        Image.fromarray((picture * 255 / 16).astype(np.uint8)).save(folder / name)
    frame = pd.DataFrame({"image": names, "label": digits.target})
    parts = train_test_split(frame, test_size=0.2, random_state=0, stratify=digits.target)
    return _written(folder, *parts)


def write_market(folder: Path) -> tuple[Path, Path]:
    """The S&P 500 from 1999 to 2018, from the arch package. A day is labelled "high" if the next
    day's range, log(high/low), is in the top fifth of those before TEST_FROM."""
    from arch.data import sp500

    prices = sp500.load()
    ranges = np.log(np.log(prices["High"] / prices["Low"]))
    changes = np.log(prices[["Close", "Volume"]]).diff()
    frame = pd.concat([changes["Close"], ranges, changes["Volume"]], axis=1, keys=MARKET_COLUMNS)
    first = int(np.sum(frame.index < TEST_FROM))
    frame["today"] = np.where(ranges > ranges.iloc[:first].quantile(0.8), "high", "calm")
    frame["label"] = frame["today"].shift(-1)
    frame.insert(0, "date", frame.index.strftime("%Y-%m-%d"))
    folder.mkdir(parents=True, exist_ok=True)
    # The test file starts with the history that its first window needs.
    return _written(folder, frame.iloc[1 : first - 1], frame.iloc[first - WINDOW + 1 : -1])


def _written(folder: Path, train: pd.DataFrame, test: pd.DataFrame) -> tuple[Path, Path]:
    write_table(train, folder / "train.csv")
    write_table(test, folder / "test.csv")
    return folder / "train.csv", folder / "test.csv"
