"""Trained models through the masked protocol, and `veilmul predict`."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

from support.harness import TappedServer, forbid_own_pads, listed_root, uniformity
from support.rig import ROOT
from veilmul import InputError, IntegrityError
from veilmul.attention import Classifier, Example, Span
from veilmul.cli import app
from veilmul_common.attention.rows import read_examples
from veilmul_common.attention.samples import Encoder, collate
from veilmul_common.tables import read_table
from veilmul_server.hosting.publish import make_bundle
from veilmul_server.training.run import Training
from veilmul_server.training.settings import Settings
from veilmul_server.training.steps import logits_of

WORDS, LABELS = ("card", "loan"), ("=card", "loan\x1b[2J")
INPUTS = {
    "text": {"model": "user-attention", "text": "text", "length": 8},
    "fused": {"model": "user-attention", "text": "text", "length": 8, "image": "image"},
    "series": {"model": "skip-attention", "series": ["x"], "window": 3},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    rows = ["date,text,image,x,label,regions"]
    for n in range(28):
        Image.new("RGB", (9, 7), (200 * (n % 2), n, 0)).save(folder / f"{n}.png")
        cells = f"my {WORDS[n % 2]} {n},{n}.png,{n % 2},{LABELS[n % 2]},{'0 0 2 2' * (n == 3)}"
        rows.append(f"2024-01-{n + 1:02},{cells}")
    (folder / "data.csv").write_text("\n".join(rows))
    return folder


def publish(folder, name):
    usual = {"preset": "small", "epochs": 4, "batch": 8, "seed": 0, "image_size": 8}
    model, _ = Training(folder / "data.csv", Settings(**INPUTS[name], **usual)).run()
    make_bundle(model.hosted(), "test").write(folder / "models" / name, replace=False)
    return model


@pytest.fixture(scope="module")
def text(folder):
    return publish(folder, "text")


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.setenv("VEILMUL_HOME", str(tmp_path / "home"))


@pytest.fixture
def host(folder, text):
    with TappedServer(models=folder / "models") as host:
        yield host


@pytest.fixture
def dealer(folder, text):
    with TappedServer(models=folder / "models") as dealer:
        yield dealer


class Products(TorchDispatchMode):
    """Counts this thread's matrix products, so not the servers'. A dry run has no values."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.count += bool(re.search("mm|mv|conv|linear|matmul", str(op))) and not result.is_meta
        return result


def predict(host, name, *arguments, trusting=True):
    command = ["predict", name, "--server", host.address, "--insecure", *map(str, arguments)]
    with host.connect() as client:
        root = listed_root(client, name)
    if trusting and root and "--root" not in command:
        command += ["--root", root]
    return CliRunner().invoke(app, command, catch_exceptions=False)


def require_agreement(model, folder, printed):
    examples = read_examples(read_table(folder / "data.csv"), model.recipe, folder)
    local = logits_of(model.network, [*map(Encoder(model.recipe), examples.values())]).softmax(1)
    rows = json.loads(printed)
    assert [row["row"] for row in rows] == [at + 2 for at in examples]
    assert [row["prediction"] for row in rows] == [LABELS[at % 2] for at in examples]
    assert [row["probability"] for row in rows] == pytest.approx(local.amax(1).tolist(), abs=1e-3)


@pytest.mark.parametrize("level", range(4))
def test_masked_predictions_are_the_local_ones(host, folder, text, level):
    done = predict(host, "text", folder / "data.csv", "--json", "--level", level)
    require_agreement(text, folder, done.stdout)


def test_the_command_needs_a_root_once(host, folder, text):
    with pytest.raises(InputError, match=r"no trusted root.*--root"):
        predict(host, "text", folder / "data.csv", trusting=False)
    predict(host, "text", folder / "data.csv")
    done = predict(host, "text", folder / "data.csv", "--json", trusting=False)
    require_agreement(text, folder, done.stdout)


@pytest.mark.parametrize("name", ["fused", "series"])
def test_pictures_and_series_with_a_dealer(host, dealer, folder, name):
    model = publish(folder, name)
    done = predict(host, name, folder / "data.csv", "--json", "--dealer", dealer.address)
    require_agreement(model, folder, done.stdout)


def test_with_a_dealer_the_client_makes_no_product_with_the_weights(
    host, dealer, text, monkeypatch
):
    forbid_own_pads(monkeypatch)
    example = Example("my card")

    with Products() as local, torch.no_grad():
        text.network(**collate([Encoder(text.recipe)(example)]))
    with host.connect(dealer=dealer.address) as client, Products() as remote:
        host.tap.record()
        Classifier(client, "text", root=listed_root(client, "text")).probabilities([example])
    assert (local.count, remote.count) == (2 * 5 + 2, 0)
    # Four matrices a layer, the read-out's adjustment and the head.
    assert len({seen.request.product.matrix for seen in host.tap.products}) == 2 * 4 + 2


def test_the_server_sees_neither_lengths_nor_marks_nor_the_exact_count(host):
    short = [Example("hi")] * 9
    long = [Example("my card is late jo@example.com again", [Span(0, 7, 0.5)])] * 13
    with host.connect() as client:
        classifier, calls = (
            Classifier(client, "text", root=listed_root(client, "text"), pads="precomputed"),
            [],
        )
        for examples in (short, long):
            host.tap.record()
            assert len(classifier.probabilities(examples)) == len(examples)
            calls.append([(s.request.product.rows, s.values.size) for s in host.tap.products])
    assert calls[0] == calls[1]
    assert uniformity(np.concatenate([s.values for s in host.tap.products]).reshape(-1, 5)) < 8


def test_what_has_the_strongest_mark_is_not_sent_even_unmasked(host):
    with host.connect(level=0) as client:
        classifier, sent = Classifier(client, "text", root=listed_root(client, "text")), []
        for secret, strength in (("loan", 1), ("a b c card", 1), ("loan", 0.9)):
            host.tap.record()
            mark = Span(3, 3 + len(secret), strength)
            classifier.probabilities([Example(f"my {secret} 7", [mark])])
            sent.append(b"".join(seen.values.tobytes() for seen in host.tap.products))
    assert sent[0] == sent[1] != sent[2]


def test_a_wrong_answer_is_caught_and_nothing_is_written(host, folder, tmp_path):
    host.tap.falsify(lambda rows, _: rows[::-1])
    with pytest.raises(IntegrityError):
        predict(host, "text", folder / "data.csv", "--output", tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_labels_stay_text_and_inputs_stay_whole(host, folder, tmp_path):
    data = folder / "data.csv"
    assert "loan\\x1b[2J" in predict(host, "text", data).stdout
    predict(host, "text", data, "--output", tmp_path / "out.csv", "--keep", "X")
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith('2,"0","\'=card",0.')
    with pytest.raises(InputError, match="is an input"):
        predict(host, "text", data, "--output", data)


def test_a_bad_row_is_refused_before_any_call(host, tmp_path):
    (tmp_path / "a.csv").write_text("text,marks\nmy card,card\nmy loan,card\n")
    host.tap.record()
    with pytest.raises(InputError, match="row 3: the marked phrase 'card' is not in the text"):
        predict(host, "text", tmp_path / "a.csv", "--level", 0)
    assert not host.tap.products


def test_a_recipe_that_does_not_fit_the_model_is_refused(host, folder, text):
    recipe = text.recipe.model_copy(update={"labels": ("a", "b", "c")})
    model = dataclasses.replace(
        text.hosted(), assets={"recipe.json": recipe.model_dump_json().encode()}
    )
    make_bundle(model, "test").write(folder / "models/unfit", replace=False)
    with pytest.raises(InputError, match="one finite score for each"):
        predict(host, "unfit", folder / "data.csv")


@pytest.mark.slow
def test_the_readme_command():
    script = ROOT / "examples/attention/private_digits.py"
    printed = subprocess.check_output([sys.executable, script], text=True)
    assert int(re.search(r"(\d+) of 360", printed)[1]) >= 342


@pytest.mark.slow
def test_the_benchmark_runs():
    command = [Path(sys.executable).with_name("veilmul"), "bench", "attention", "--quick", "--json"]
    (table,) = json.loads(subprocess.check_output(command))["tables"]
    assert table["rows"][0]["throughput_ratio"] > 0
