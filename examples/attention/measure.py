"""Measures the figures of docs/attention/results.md, and prints one JSON object a line.

python examples/attention/measure.py banking77 --data FOLDER   # with train.csv and test.csv
python examples/attention/measure.py digits
python examples/attention/measure.py market
python examples/attention/measure.py pretrained
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import influence
import pandas as pd
import public_data

import veilmul
from veilmul import InputError
from veilmul.attention import Classifier, Example
from veilmul_common.attention.rows import read_examples
from veilmul_common.attention.samples import Encoder
from veilmul_common.tables import read_table, write_table
from veilmul_server.hosting.publish import make_bundle
from veilmul_server.plugins.attention.checkpoint import Checkpoint
from veilmul_server.training.report import MEASURES
from veilmul_server.training.run import Training
from veilmul_server.training.settings import Settings
from veilmul_server.training.steps import logits_of

Row = dict[str, Any]

USER, SKIP = {"model": "user-attention"}, {"model": "skip-attention"}
VARIANTS: dict[str, Row] = {
    "user": USER,
    "user-cross-entropy": {**USER, "privacy_weight": 0, "attention_weight": 0},
    "user-plain": {**USER, "plain": True},
    "skip": SKIP,
    "skip-no-skip-loss": {**SKIP, "skip_weight": 0},
}
MASKED = ("user", "skip")


def banking77(data: Path, work: Path, seed: int) -> tuple[Path, dict[str, Row]]:
    # The 77 intents are published with the data set, so their list is no secret.
    table = read_table(data / "train.csv")
    intents = sorted(set(table.texts(table.column("category"))))
    write_table(pd.DataFrame({"category": intents}), work / "intents.csv")
    text: Row = {"text": "text", "label": "category", "length": 64, "truncate": True}
    text |= {"test": data / "test.csv", "validation": 0.05, "epochs": 14}
    runs = {n: {**text, **x, "seed": seed, "precision": "bfloat16"} for n, x in VARIANTS.items()}
    for epsilon in (8, 3):
        private = {**text, "epsilon": epsilon, "labels": work / "intents.csv", "validation": 0}
        private["preset"] = "small"
        runs |= {f"{name}-epsilon-{epsilon}": private | VARIANTS[name] for name in MASKED}
    return data / "train.csv", runs


def digits(work: Path, seed: int) -> tuple[Path, dict[str, Row]]:
    train, test = public_data.write_digits(work)
    image: Row = {"image": "image", "image_size": 8, "patch": 4, "grey": True, "test": test}
    image |= {"epochs": 80, "patience": 80, "seed": seed, "precision": "bfloat16"}
    return train, {name: image | variant for name, variant in VARIANTS.items()}


def market(work: Path, seed: int) -> tuple[Path, dict[str, Row]]:
    train, test = public_data.write_market(work)
    series: Row = {"series": public_data.MARKET_COLUMNS, "window": public_data.WINDOW, "test": test}
    series |= {"epochs": 6, "seed": seed, "precision": "bfloat16"}
    return train, {name: series | VARIANTS[name] for name in ("skip", "skip-no-skip-loss")}


def trained(name: str, train: Path, settings: Settings, work: Path) -> Iterator[Row]:
    model, report = Training(train, settings).run(work / f"{name}.safetensors")
    scores = report.scores["test"]
    row: Row = {"run": name, **{measure: getattr(scores, measure) for measure in MEASURES}}
    row |= {"rows": scores.rows, "kept_epoch": report.kept_epoch}
    yield row | {"high": scores.by_label.get("high"), "privacy": report.privacy}
    assert settings.test
    examples = [*read_examples(read_table(settings.test), model.recipe, work).values()]
    if settings.text and settings.model == "user-attention" and not settings.epsilon:
        yield {"run": name, "influence": influence.on_text(model, examples)}
    if name in MASKED:
        yield {"run": name, **agreement(model, examples, work / "models")}


def agreement(model: Checkpoint, examples: list[Example], models: Path) -> Row:
    """Level 3, with a dealer, against float32 on this machine."""
    encode = Encoder(model.recipe, truncate=True)
    local = logits_of(model.network, [*map(encode, examples)]).softmax(1).numpy()
    make_bundle(model.hosted(), model.architecture.kind).write(models / "measured", replace=True)
    with veilmul.local(models=models, dealer=True) as client:
        masked = Classifier(client, "measured").probabilities(examples, truncate=True)
    agreeing = int((masked.argmax(1) == local.argmax(1)).sum())
    return {"agreeing": agreeing, "of": len(local), "largest_gap": float(abs(masked - local).max())}


def measure(options: argparse.Namespace, work: Path) -> Iterator[Row]:
    if options.what == "pretrained":
        yield from influence.on_pretrained()
        return
    if options.what == "banking77":
        train, runs = banking77(options.data, work, options.seed)
    else:
        train, runs = {"digits": digits, "market": market}[options.what](work, options.seed)
    if unknown := set(options.only or ()) - runs.keys():
        raise InputError(f"there is no run {min(unknown)!r}; choose from {', '.join(runs)}")
    shorter = {"epochs": options.epochs} if options.epochs else {}
    for name in options.only or runs:
        yield from trained(name, train, Settings(**runs[name] | shorter), work)
    if options.what == "market":
        import market_baselines

        yield from market_baselines.measure(train, work / "test.csv", options.seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("banking77", "digits", "market", "pretrained"))
    parser.add_argument("--data", type=Path, default=Path(), help="Banking77's folder")
    parser.add_argument("--only", nargs="+", metavar="RUN", help=f"such as {', '.join(VARIANTS)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, help="fewer, to see that it runs")
    parser.add_argument("--keep", type=Path, help="an existing folder to leave the models in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for row in measure(options, options.keep or Path(scratch)):
            print(
                json.dumps({k: v for k, v in row.items() if v is not None}, default=dict),
                flush=True,
            )


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
