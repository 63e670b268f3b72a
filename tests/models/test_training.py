"""Training: splits, early stopping, DP-SGD and the command."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import stats
from typer.testing import CliRunner

from veilmul import InputError, VeilmulError
from veilmul.cli import app as client_app
from veilmul_common.attention.samples import collate
from veilmul_common.tables import Spelling
from veilmul_server.cli.commands import app
from veilmul_server.hosting.bundle import Bundle
from veilmul_server.plugins.attention.checkpoint import Checkpoint, build
from veilmul_server.training import private, splits
from veilmul_server.training.dataset import Dataset, first_recipe, read_labelled
from veilmul_server.training.loop import Epoch
from veilmul_server.training.report import Scores, TrainingReport
from veilmul_server.training.run import Training
from veilmul_server.training.settings import Settings
from veilmul_server.training.steps import Steps

TEXT = {"model": "user-attention", "text": "text", "length": 8}
TRAIN = "train user-attention data.csv --text text --length 8 --models models"


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"my {word} number {n},{word}" for n in range(20) for word in ("card", "loan")]
    (tmp_path / "data.csv").write_text(
        "\n".join(["text,label", *rows, "<b>MY</b> card number 0,Card"])
    )
    (tmp_path / "labels.csv").write_text("label\ncard\nloan\nunused\n")
    return tmp_path / "data.csv"


def train(extra=""):
    return CliRunner().invoke(app, f"{TRAIN} {extra}".split(), catch_exceptions=False)


def test_the_command_writes_a_bundle_and_a_report(data):
    done = train("--epochs 3 --batch 8 --folds 2 --seed 0 --test data.csv")
    assert done.stdout.strip() == Bundle.read(data.parent / "models/user-attention").root.hex()
    records = data.parent / "user-attention.training"
    report = json.loads((records / "report.json").read_text())
    assert [*report["scores"]] == ["fold 1", "fold 2", "validation", "test"]
    assert (report["duplicates_dropped"], report["training_rows"]) == (1, 36)
    assert report["scores"]["test"]["f1"] == 1
    assert (records / "report.png").read_bytes().startswith(b"\x89PNG")
    root = CliRunner().invoke(client_app, ["seal", "data.csv"]).stdout.strip()
    assert Checkpoint.read(records / "checkpoint.safetensors").recipe.data_root == root
    with pytest.raises(InputError, match="exists"):
        train()


def test_an_interrupted_run_keeps_its_checkpoint(data, monkeypatch):
    epoch, started = Steps.epoch, []

    def interrupted(steps):
        started.append(1)
        if len(started) == 2:
            raise KeyboardInterrupt
        return epoch(steps)

    monkeypatch.setattr(Steps, "epoch", interrupted)
    done = train()
    assert done.exit_code == 130
    assert "publish user-attention user-attention.training/checkpoint.safetensors" in done.stderr
    saved = build("user-attention.training/checkpoint.safetensors")
    assert saved.module(**saved.example).shape == (2, 2)
    with pytest.raises(InputError, match="earlier run"):
        train()
    rescue = CliRunner().invoke(app, done.stderr.partition("veilmul-server ")[2].splitlines()[0])
    assert rescue.stdout.strip() == Bundle.read(data.parent / "models/user-attention").root.hex()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--label kind", "no column is named 'kind'"),
        ("--label text", "cannot be an input"),
        ("--series x", "name the input"),
        ("--length 3", "row 2: the text has 4 words"),
        ("--length 5000", "text.length"),
        ("--epochs 0", "epochs"),
        ("--epsilon nan", "epsilon"),
        ("--epsilon 3", "needs --labels"),
        ("--epsilon 3 --labels labels.csv --seed 1", "no --seed"),
        ("--epsilon 3 --labels data.csv", "not the data"),
        ("--records models/x", "out of --models"),
        ("--test missing.csv", "missing.csv"),
        ("--synonyms labels.csv", "no column is named 'word'"),
    ],
)
def test_bad_options_leave_nothing_behind(data, extra, message):
    with pytest.raises(InputError, match=message):
        train(extra)
    assert {path.name for path in data.parent.iterdir()} == {"data.csv", "labels.csv"}


def test_only_a_checkpoint_is_published(data):
    with pytest.raises(InputError, match="not a checkpoint"):
        build(str(data))


def test_early_stopping_keeps_the_best_epoch(data, rng):
    rows = [f"word{n},{label}" for n, label in enumerate(rng.choice(["a", "b"], 40))]
    data.write_text("\n".join(["text,label", *rows]))
    settings = Settings(**TEXT, epochs=30, patience=2, validation=0.5, batch=4, seed=0)
    model, report = Training(data, settings).run(data.with_name("kept"))
    losses = [epoch.validation_loss for epoch in report.history]
    assert report.kept_epoch == np.argmin(losses) + 1 == len(losses) - 2
    assert model.network.head.weight.equal(Checkpoint.read("kept").network.head.weight)


def test_folds_are_stratified_and_cover_each_row_once():
    targets = np.arange(30) % 3
    folds = [*splits.folds(targets, Settings(**TEXT, folds=5, seed=0))]
    assert sorted(np.concatenate([scored for _, scored in folds])) == [*range(30)]
    for rest, scored in folds:
        assert sorted([*rest, *scored]) == [*range(30)]
        assert np.bincount(targets[scored]).tolist() == [2, 2, 2]


def test_series_walk_forward():
    settings = Settings(model="skip-attention", series=["x"], window=5, folds=3)
    ends = [(a[0], a[-1], b[0], b[-1]) for a, b in splits.folds(np.zeros(80, int), settings)]
    assert ends == [(0, 14, 20, 39), (0, 34, 40, 59), (0, 54, 60, 79)]


def test_scalers_see_only_the_training_rows(data):
    days = np.datetime64("2024-01-01") + np.arange(60)
    rows = [f"{day},{n % 2 if n < 40 else 1000},{'ab'[n % 2]}" for n, day in enumerate(days)]
    data.write_text("\n".join(["date,x,label", *rows[:-1], f"{days[-1]},1,"]))
    options = {"series": ["x"], "window": 4, "validation": 0.4, "epochs": 1, "seed": 0}
    model, _ = Training(data, Settings(model="skip-attention", preset="small", **options)).run()
    assert model.recipe.series.columns["x"].mean == pytest.approx(0.5, abs=0.02)


@pytest.mark.filterwarnings("error:Glyph")
def test_labels_that_the_font_lacks_are_plotted_quietly(tmp_path):
    scores = {"test": Scores.of(np.arange(2), np.arange(2), ["卡", "贷款"])}
    TrainingReport("", None, 2, 0, 1, [Epoch(1, None, None)], scores).plot(tmp_path / "report.png")
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_scores():
    scores = Scores.of(np.array([0, 0, 0, 2]), np.array([0, 0, 2, 2]), "abc")
    found = scores.accuracy, scores.precision, scores.recall, scores.f1
    assert found == pytest.approx((3 / 4, 3 / 4, 5 / 6, 11 / 15))
    assert [*scores.by_label] == ["a", "c"]


def private_steps(data, monkeypatch, model):
    monkeypatch.setattr(private, "_noise_multiplier", lambda *_: 2.0)
    settings = Settings(**TEXT | {"model": model}, preset="small", epsilon=3, labels=data, batch=2)
    table = read_labelled(data, settings, Spelling())
    recipe = first_recipe(table, "0" * 64, settings, Spelling())
    rows = Dataset.read(table, data.parent, recipe, settings).labelled(recipe, np.arange(5))
    network, twin = (Checkpoint.untrained(settings.architecture, recipe).network for _ in "ab")
    twin.load_state_dict(network.state_dict())
    return private.PrivateSteps(network, rows, settings), network, twin.eval(), rows, settings


@pytest.mark.parametrize("model", ["user-attention", "skip-attention"])
def test_each_row_is_clipped_on_its_own(data, monkeypatch, model):
    data.write_text("text,label\na a a,x\nb,y\nmy new card is late,x\nb c,y\njo@example.com,x\n")
    steps, network, twin, rows, settings = private_steps(data, monkeypatch, model)
    names = [name for name, weight in network.named_parameters() if weight.requires_grad]
    wanted = 0
    for sample, target in zip(*rows, strict=True):
        loss = twin.losses(collate([sample]), torch.tensor([target]), settings.loss_weights)
        parts = torch.autograd.grad(loss, [*map(twin.get_parameter, names)])
        gradient = torch.cat([part.flatten() for part in parts]).double()
        assert gradient.norm() > private.CLIP
        wanted += gradient * private.CLIP / gradient.norm()
    steps.clip_and_sum(np.arange(5))
    found = torch.cat([network.get_parameter(name).grad.flatten() for name in names])
    assert (found - wanted).norm() < 1e-4


def test_every_step_adds_fresh_noise_of_the_accounted_size(data, monkeypatch):
    noises = []
    for _ in range(2):
        torch.manual_seed(0)
        steps, network, *_ = private_steps(data, monkeypatch, "user-attention")
        monkeypatch.setattr(private, "by_length", lambda *_: [])  # nothing is drawn
        next(steps.epoch())
        noises.append(network.stem.features.weight.grad.flatten()[::8].numpy())
    assert stats.kstest(noises[0], "norm", (0, 2 * private.CLIP)).statistic < 0.01
    assert abs(np.corrcoef(noises)[0, 1]) < 0.02


def test_an_opacus_that_would_add_its_own_noise_is_refused(data, monkeypatch):
    steps, *_ = private_steps(data, monkeypatch, "user-attention")
    monkeypatch.delattr(private._Optimizer, "add_noise")  # as if Opacus had renamed it
    with pytest.raises(VeilmulError, match="did not take Veilmul's noise"):
        next(steps.epoch())


def test_a_private_model_records_epsilon_and_nothing_else_of_the_data(data):
    settings = Settings(**TEXT, epsilon=3, labels="labels.csv", epochs=2, patience=1)
    training = Training(data, settings)
    model, report = training.run()
    assert 2.9 < model.recipe.privacy.epsilon <= 3
    assert model.recipe.privacy.delta == 1e-5
    assert model.recipe.labels == ("card", "loan", "unused")
    assert report.kept_epoch == 2
    assert report.data_root.encode() not in model.hosted().assets["recipe.json"]
    training.seal.write(data.with_name("data.csv.seal.json"))
    checked = CliRunner().invoke(client_app, f"verify data.csv --root {model.recipe.data_root}")
    assert checked.exit_code == 0


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("options", [{}, {"epsilon": 8, "labels": "labels.csv"}])
def test_training_uses_the_gpu(data, options):
    model, _ = Training(data, Settings(**TEXT, epochs=1, **options)).run()
    assert model.network.head.weight.is_cuda


def test_help_loads_no_heavy_library():
    script = (
        "import sys, veilmul.cli, veilmul_server.cli.commands\n"
        "print({'torch', 'pandas', 'opacus', 'PIL'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
