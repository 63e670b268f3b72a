"""Which root a client trusts, and what becomes of cached check vectors after a failed check."""

import json
import os
import sys

import pytest
import torch
import transformers

import veilmul
from support import zoo
from support.harness import TappedServer
from support.rig import BIN, ROOT, run
from veilmul import InputError, IntegrityError, ModelChangedError
from veilmul.hosted import retirement

X = torch.ones(4, 6).cumsum(0)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("VEILMUL_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    zoo.publish(zoo.small(), folder / "small")
    return folder


@pytest.fixture(scope="module")
def root(models):
    return json.loads((models / "small" / "config.json").read_text())["root"]


@pytest.fixture
def host(models):
    with TappedServer(models=models) as host:
        yield host


@pytest.mark.parametrize("level", [2, 3])
def test_a_model_without_a_trusted_root_is_refused_before_any_of_it_is_read(host, root, level):
    with host.connect(level=level) as client:
        with pytest.raises(
            InputError, match=r"timing.*publisher.*veilmul-server root.*root="
        ) as error:
            client.model("small")
        assert root not in str(error.value)  # or it would be pasted back in
        assert client.stats.messages == 1
        client.model("small", root=root)
    with host.connect(level=level) as client:
        assert client.model("small").root == root


@pytest.mark.parametrize("level", [0, 1])
def test_a_root_that_was_only_seen_first_counts_at_the_open_levels_alone(tmp_path, level):
    zoo.publish(zoo.small(1), tmp_path / "models" / "m")
    with TappedServer(models=tmp_path / "models") as host, host.connect(level=level) as client:
        client.model("m")
        with host.connect() as private, pytest.raises(InputError, match="no trusted root"):
            private.model("m")
        new = zoo.publish(zoo.small(2), tmp_path / "models" / "m").root.hex()
        with pytest.raises(ModelChangedError):
            client.model("m")
        client.model("m", root=new)
        assert client.model("m").root == new
        with host.connect() as private:
            assert private.model("m").root == new


@pytest.mark.parametrize("level", [0, 3])
def test_a_new_key_does_not_drop_a_pin_in_silence(host, root, level):
    with host.connect(level=level) as client:
        client.model("small", root=root)
    with host.connect(level=level, key=bytes(32)) as client:
        with pytest.raises(ModelChangedError, match="pinned under another key"):
            client.model("small")
        client.model("small", root=root)
        assert client.model("small").root == root


@pytest.mark.slow
def test_a_local_server_is_trusted_with_its_own_folder_and_leaves_no_pin(models, root, home):
    with veilmul.local(models=models) as client:
        assert client.model("small").root == root
        with pytest.raises(ModelChangedError):
            client.model("small", root="0" * 64)
    assert not (home / "pins").exists()


def fail_a_check(host, root):
    with host.connect() as client:
        model = client.model("small", root=root)
        host.tap.falsify(lambda rows, _: rows[::-1])
        with pytest.raises(IntegrityError):
            model(X)
    host.tap.reset()


def as_another_process():
    retirement._in_this_process.clear()


def downloads(host, root):
    """Whether a new client gets the model from the server, and so makes its own check vectors."""
    with host.connect() as client:
        model = client.model("small", root=root)
        messages = client.stats.messages
        model(X)
    return messages > 1


@pytest.mark.parametrize("same_process", [True, False])
def test_a_failed_check_ends_every_client_with_those_check_vectors(host, root, same_process):
    with host.connect() as second:
        model = second.model("small", root=root)
        fail_a_check(host, root)
        if not same_process:
            as_another_process()
        host.tap.record()
        with pytest.raises(IntegrityError, match="another client"):
            model(X)
        assert (second.closed, host.tap.products) == (True, [])
    assert [downloads(host, root), downloads(host, root)] == [True, False]


def test_a_cache_that_cannot_be_deleted_does_not_bring_them_back(host, root, monkeypatch):
    monkeypatch.setattr("shutil.rmtree", lambda *_, **__: None)
    fail_a_check(host, root)
    as_another_process()
    assert downloads(host, root)


def test_no_cache_is_used_where_a_failed_check_could_not_be_recorded(host, root, home):
    downloads(host, root)
    for folder in (home, home / "cache"):
        if (folder / "retired").exists():
            (folder / "retired").rmdir()
        (folder / "retired").touch()  # a folder cannot be made there, even by root
    assert downloads(host, root)


def test_emptying_the_cache_folder_harms_no_running_client(host, root, home):
    with host.connect() as client:
        model = client.model("small", root=root)
        wanted = model(X)
        (home / "cache").rename(home / "gone")
        assert torch.equal(model(X), wanted)


@pytest.mark.slow
def test_anybody_gets_the_published_root_from_the_checkpoint_on_any_number_of_threads(tmp_path):
    config = transformers.LlamaConfig(
        hidden_size=512, intermediate_size=1024, num_hidden_layers=1, num_attention_heads=4,
        vocab_size=3000,
    )  # fmt: skip
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "checkpoint")
    source = "huggingface", tmp_path / "checkpoint"
    published = run(BIN / "veilmul-server", "publish", *source, "--models", tmp_path / "m").stdout
    before = set(tmp_path.rglob("*"))
    for threads in ("1", "3", "16"):
        names = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"
        environment = os.environ | dict.fromkeys(names, threads) | {"MKL_DYNAMIC": "false"}
        done = run(BIN / "veilmul-server", "root", *source, env=environment, cwd=tmp_path)
        assert done.stdout == published
    assert (len(published), set(tmp_path.rglob("*"))) == (65, before)


@pytest.mark.slow
def test_an_exported_program_has_one_root_on_any_number_of_threads(tmp_path):
    script = """
import sys, torch
from support import zoo
from veilmul_server.hosting.publish import make_bundle
torch.set_num_threads(int(sys.argv[1]))
torch.manual_seed(0)
print(make_bundle(zoo.tagger(), "test").root.hex())
"""
    roots = {run(sys.executable, "-c", script, n, cwd=ROOT / "tests").stdout for n in (1, 3, 16)}
    assert len(roots) == 1
