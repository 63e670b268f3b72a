"""Hosted models: publishing, running, pins and the cache."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import veilmul
from support import zoo
from support.harness import TappedServer, forbid_own_pads, listed_model, relative_error, uniformity
from support.rig import ROOT, pinned
from veilmul import InputError, IntegrityError
from veilmul_server.hosting import whole
from veilmul_server.hosting.publish import make_bundle
from veilmul_server.plugins import TorchModel, huggingface

BIN, EXAMPLES = Path(sys.executable).parent, ROOT / "examples"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("VEILMUL_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def tagger(folder):
    model = zoo.tagger()
    zoo.publish(model, folder / "tagger")
    return model.module


@pytest.fixture(scope="module")
def small(folder):
    model = zoo.small()
    zoo.publish(model, folder / "small")
    return model.module


@pytest.fixture
def host(folder):
    with TappedServer(models=folder) as host:
        yield host


@pytest.fixture
def dealer(folder):
    with TappedServer(models=folder) as dealer:
        yield dealer


@pytest.mark.parametrize(
    ("level", "pads"), [(0, "auto"), (1, "auto"), (2, "lattice"), (3, "auto"), (3, "dealer")]
)
def test_a_program_runs_at_any_level_batch_and_length(host, dealer, tagger, level, pads):
    with host.connect(level=level, dealer=dealer.address if pads == "dealer" else None) as client:
        model = listed_model(client, "tagger", pads=pads)
        assert model.assets == {"notes.txt": b"hello"}
        for batch, length in ((1, 1), (3, 9)):
            inputs, before = tagger.inputs(batch, length), client.stats
            inputs["ids"][0, 5:] = 0
            found, wanted = model(**inputs), tagger(**inputs)
            assert relative_error(found.logits, wanted["logits"].detach()) < 1e-4
            assert relative_error(found["pooled"], wanted["pooled"].detach()) < 1e-4
            used = client.stats - before
            assert used.calls == tagger.calls(length)
            assert used.products_checked >= used.rows


def test_inputs_are_masked_and_answers_checked(host, small):
    with host.connect() as client:
        model = listed_model(client, "small")
        host.tap.record()
        model(np.zeros((1000, 6)))
        assert uniformity(np.concatenate([s.values for s in host.tap.products]).reshape(-1, 5)) < 8
        host.tap.falsify(lambda rows, _: rows[::-1])
        with pytest.raises(IntegrityError):
            model(torch.randn(4, 6))


def test_with_a_dealer_the_client_keeps_no_weights(host, dealer, small, home, monkeypatch):
    forbid_own_pads(monkeypatch)
    with host.connect(dealer=dealer.address) as client:
        x = torch.randn(3, 6)
        assert relative_error(listed_model(client, "small")(x), small(x).detach()) < 1e-4
    assert [path.name for path in (home / "cache").glob("*/*")] == ["contents"]


def test_a_dealer_without_the_model_says_so(host, server, small):
    with host.connect(dealer=server.address) as client:
        with pytest.raises(veilmul.UnavailableError, match="dealer does not host"):
            listed_model(client, "small")
        assert not client.closed


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"ids": [[1]]}, r"takes \(ids: int64\[batch, length\], extra: float32\[batch, 16\]\)"),
        ({"ids": [[1]], "extra": np.ones((2, 16))}, r"extra must be float32\[batch, 16\]"),
        ({"ids": [[1.5]], "extra": np.ones((1, 16))}, r"ids must be int64.*got float32\[1, 1\]"),
        ({"ids": "text", "extra": np.ones((1, 16))}, "got str"),
    ],
)
def test_bad_inputs(host, tagger, inputs, message):
    with host.connect() as client, pytest.raises(InputError, match=message):
        listed_model(client, "tagger")(**inputs)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("ids", 50, "outside 0 to 49"), ("extra", torch.nan, "not finite")],
)
def test_bad_values_fail_only_after_the_last_call(host, tagger, name, value, message):
    def calls_seen():
        return [(s.request.product.matrix, s.request.product.rows) for s in host.tap.products]

    with host.connect() as client:
        model, inputs = listed_model(client, "tagger"), tagger.inputs(2, 3)
        host.tap.record()
        model(**inputs)
        usual, inputs[name][1, 2] = calls_seen(), value
        host.tap.record()
        with pytest.raises(InputError, match=message):
            model(**inputs)
        assert calls_seen() == usual


@pytest.mark.parametrize("level", [0, 1, 2, 3])
def test_the_whole_model_on_the_server_only_below_level_2(host, tagger, level):
    inputs = tagger.inputs(3, 7)
    with host.connect(level=level) as client:
        if level >= 2:
            with pytest.raises(InputError, match="forbids"):
                listed_model(client, "tagger", unchecked=True)
            return
        model, before = listed_model(client, "tagger", unchecked=True), client.stats
        assert relative_error(model(**inputs).logits, tagger(**inputs)["logits"].detach()) < 1e-4
        used = client.stats - before
        assert (used.calls, used.messages, used.products_checked) == (1, 1, 0)
        with pytest.raises(InputError, match="outside 0 to 49"):
            model(inputs["ids"] + 50, inputs["extra"])


def test_the_server_keeps_one_float_copy_and_only_while_it_is_used(
    host, folder, small, monkeypatch
):
    copies, make = weakref.WeakSet(), whole._float_module

    def watched(*args):
        copies.add(module := make(*args))
        return module

    monkeypatch.setattr(whole, "_float_module", watched)
    zoo.publish(zoo.small(3), folder / "passing")
    with host.connect(level=1) as client:
        for name in ("small", "passing", "passing"):
            listed_model(client, name, unchecked=True)(torch.ones(1, 6))
            assert len(copies) == 1
        shutil.rmtree(folder / "passing")
        client.models()
        assert not copies
        listed_model(client, "small", unchecked=True)(torch.ones(1, 6))
        monkeypatch.setattr(whole, "_IDLE_SECONDS", 0)
        client.models()
        assert not copies


def test_a_whole_model_must_fit_the_device(folder, tagger):
    with (
        TappedServer(models=folder, device_memory="8 KiB") as host,
        host.connect(level=1) as client,
    ):
        model = listed_model(client, "tagger", unchecked=True)
        with pytest.raises(veilmul.VeilmulError, match=r"whole model takes .* does not fit"):
            model(**tagger.inputs(1, 2))


def test_a_float_copy_counts_against_the_device_budget(folder, small, rng):
    w, x = rng.standard_normal((2, 32, 32), np.float32)  # 11 KiB on the device
    with (
        TappedServer(models=folder, device_memory=2 * 11_264 + 8) as host,
        host.connect(level=1) as client,
    ):
        matrices = [client.upload(w), client.upload(-w)]
        assert host.store.device.used == 2 * 11_264
        listed_model(client, "small", unchecked=True)(torch.ones(1, 6))
        for matrix in matrices:
            matrix(x)
            assert host.store.device.used == 11_264


def pieces_read(host, **options):
    with host.connect(**options) as client:
        model = listed_model(client, "small")
        messages = client.stats.messages - 2  # two listings
        return messages, model(torch.ones(1, 6))


def test_the_second_start_downloads_nothing_and_a_damaged_cache_is_rebuilt(host, small, home):
    first, wanted = pieces_read(host)
    assert first == 1 + 2 * 3  # the manifest; each layer's bias, scales and matrix
    assert pieces_read(host)[0] == 0
    for path in (home / "cache").glob("*/*"):
        assert path.stat().st_mode & 0o077 == 0
        good = path.read_bytes()
        for damaged in (b"", good[:-1], good[:60] + bytes([good[60] ^ 1]) + good[61:]):
            path.write_bytes(damaged)
            count, found = pieces_read(host)
            assert count > 0
            assert torch.equal(found, wanted)
            assert pieces_read(host)[0] == 0
    assert pieces_read(host, key=bytes(32))[0] == first


def test_a_failed_check_discards_the_cache_but_not_the_pin(host, small, home):
    with host.connect() as client:
        model = listed_model(client, "small")
        assert any((home / "cache").iterdir())
        host.tap.falsify(lambda rows, _: rows[::-1])
        with pytest.raises(IntegrityError):
            model(torch.randn(4, 6))
    assert [path.name for path in (home / "cache").iterdir()] == ["retired"]
    assert any((home / "pins").iterdir())


def test_a_changed_root_is_refused_until_it_is_accepted(host, folder, home):
    old = zoo.publish(zoo.small(1), folder / "changing").root.hex()
    with host.connect() as client:
        assert client.model("changing", root=old).root == old
        new = zoo.publish(zoo.small(2), folder / "changing").root.hex()
        for root in (None, old):
            with pytest.raises(veilmul.ModelChangedError, match=rf"{new}, not {old}.*root=\.\.\."):
                client.model("changing", root=root)
        assert client.model("changing", root=f" {new.upper()}\n").root == new
        assert client.model("changing").root == new
        (pin,) = (path for path in (home / "pins").iterdir() if not path.suffix)
        pin.write_bytes(pin.read_bytes()[:-1])
        with pytest.raises(veilmul.ModelChangedError, match="damaged"):
            client.model("changing")
        client.model("changing", root=new)
        assert client.model("changing").root == new


@pytest.mark.parametrize("key", ["manifest", "tensor.0/0", "scales.1/0", "matrix.0/0"])
def test_a_piece_changed_under_the_root(host, small, key, monkeypatch):
    from veilmul_server.hosting import service

    read, frame = service.ModelService.read, service.wire.frame

    def falsified(self, request, *rest):
        if request.key != key:
            return read(self, request, *rest)
        values, piece = service.wire.unframe(read(self, request, *rest), service.pb.Piece)
        return frame(np.append(values[:-1], values[-1] ^ 1), piece)

    monkeypatch.setattr(service.ModelService, "read", falsified)
    with TappedServer(models=host._settings.models) as liar, liar.connect() as client:
        with pytest.raises(IntegrityError, match=r"does not match the root.*root=\.\.\."):
            listed_model(client, "small")
        assert client.closed


def test_broken_bundles_do_not_stop_the_others(small, folder, tmp_path, caplog):
    models = tmp_path / "models"
    breakages = {
        "flipped": ("weights.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
        "cut": ("weights.safetensors", lambda data: data[:-9]),
        "garbage": ("program.pb", lambda _: b"\xff" * 9),
        "newer": ("config.json", lambda data: data.replace(b'"format": 1', b'"format": 2')),
        "list": ("config.json", lambda _: b"[]"),
        "good": ("config.json", lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")),
    }
    for name, (file, change) in breakages.items():
        shutil.copytree(folder / "small", models / name)
        (models / name / file).write_bytes(change((models / name / file).read_bytes()))
    (models / "empty").mkdir()
    with TappedServer(models=models) as host, host.connect() as client:
        assert [model.name for model in client.models()] == ["good"]
        assert listed_model(client, "good")(torch.ones(1, 6)).shape == (1, 2)
        with pytest.raises(InputError, match="no model 'cut'; it has: good"):
            listed_model(client, "cut")
    assert sum(record.message == "bundle left out" for record in caplog.records) == 6


def test_publishing_again_gives_the_same_root():
    assert make_bundle(zoo.small(), "a").root == make_bundle(zoo.small(), "b").root


def test_a_model_that_cannot_be_a_program_is_refused_with_the_reason():
    class Sorting(nn.Module):
        def forward(self, x):
            return x.sort().values

    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if len(x) > 1 else x

    with pytest.raises(InputError, match="uses sort"):
        make_bundle(TorchModel(Sorting(), {"x": torch.ones(2)}), "test")
    with pytest.raises(InputError):
        make_bundle(TorchModel(Branching(), {"x": torch.ones(3)}, {"x": {0: "n"}}), "test")


@pytest.mark.parametrize("kind", zoo.LANGUAGE)
def test_language_models_from_a_folder(host, folder, tmp_path, kind):
    local, ids = zoo.language(kind).model.eval(), torch.randint(3, 99, (2, 6))
    local.save_pretrained(tmp_path / "checkpoint")
    zoo.publish(huggingface.build(str(tmp_path / "checkpoint")), folder / kind)
    with host.connect(level=1) as client:
        unchecked = listed_model(client, kind, unchecked=True)
        at_once = unchecked(ids)
        for bad in ("text", ids[0, 0]):
            with pytest.raises(InputError):
                unchecked(bad)
    with host.connect() as client:
        model = listed_model(client, kind)
        for found in (model(ids), at_once):
            assert relative_error(next(iter(found.values())), local(ids)[0].detach()) < 1e-4
        calls = client.stats.calls
        with pytest.raises(InputError, match="outside 0 to 98"):
            model(ids + 99)
        assert client.stats.calls == 2 * calls <= 2 * (2 * 4 + 2)
        if local.can_generate():
            settings = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
            assert torch.equal(model.generate(ids, **settings), local.generate(ids, **settings))


@pytest.mark.slow
def test_the_documented_plugin_installs_publishes_and_runs(tmp_path):
    def run(*command, **environment):
        done = subprocess.run(command, text=True, capture_output=True, env=os.environ | environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    plugin = EXAMPLES / "credit_plugin"
    for name in ("credit_plugin.py", "pyproject.toml"):
        assert (plugin / name).read_text() in (EXAMPLES.parent / "docs" / "plugins.md").read_text()
    run(BIN / "pip", "install", "--target", tmp_path / "site", plugin, **pinned())
    local = runpy.run_path(str(plugin / "credit_plugin.py"))["CreditScore"]()
    safetensors.torch.save_file(local.state_dict(), tmp_path / "trained.safetensors")
    search_path = os.pathsep.join(
        filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")])
    )
    root = run(
        BIN / "veilmul-server", "publish", "credit", tmp_path / "trained.safetensors",
        "--name=credit", "--models", tmp_path / "models", PYTHONPATH=search_path,
    ).strip()  # fmt: skip
    months = torch.randn(5, 24, 12)
    with veilmul.local(models=tmp_path / "models", dealer=True) as client:  # without the plugin
        assert (
            relative_error(client.model("credit", root=root)(months), local(months).detach()) < 1e-4
        )
    with TappedServer(models=tmp_path / "models") as host:
        listing = run(BIN / "veilmul", "models", "--server", host.address, "--insecure", "--json")
    assert [(model["name"], model["root"]) for model in json.loads(listing)] == [("credit", root)]
