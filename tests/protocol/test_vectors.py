"""The files in vectors/ never change: each release must agree with them, and open them."""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import veilmul
from support import zoo
from support.harness import MODES, TappedServer, listed_root
from support.rig import ROOT
from veilmul.attention import Classifier, Example
from veilmul.cli import app
from veilmul.hosted.pins import Trust
from veilmul.secret.keys import Keys
from veilmul_common.merkle import MerkleTree
from veilmul_common.protocol import fixedpoint, wire
from veilmul_common.protocol.keystream import Keystream
from veilmul_server.identity.tenants import Tenants
from veilmul_server.plugins import find_plugin

V1 = ROOT / "tests" / "vectors" / "v1"
VECTORS = json.loads((V1 / "vectors.json").read_text())
VERSION_2 = json.loads((V1.with_name("v2") / "vectors.json").read_text())


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("VEILMUL_HOME", str(shutil.copytree(V1 / "home", tmp_path / "home")))


@pytest.mark.parametrize("case", VECTORS["fixed_point"] + VERSION_2["fixed_point"])
def test_fixed_point(case):
    encoded = fixedpoint.encode(np.array([case["row"]], float), np.ones(3), case["norm"])
    assert (encoded.values[0].tolist(), encoded.units[0].hex()) == (case["integers"], case["unit"])


def test_the_client_sends_these_bytes(server):
    case = VERSION_2["wire"]
    server.tap.record()
    with server.connect(level=0) as client:
        y = client.upload(case["w"], precision="standard", input_scale=1)(case["x"])
    assert [seen.message.hex() for seen in server.tap.seen] == [
        e["request"] for e in case["exchanges"]
    ]
    assert y.tolist() == case["y"]


@pytest.mark.parametrize(("level", "pads"), MODES)
def test_every_mode_gives_these_bits(server, level, pads):
    case = VERSION_2["wire"]
    with server.connect(level=level) as client:
        matrix = client.upload(case["w"], pads=pads, precision="standard", input_scale=1)
        assert matrix(case["x"]).tolist() == case["y"]


@pytest.mark.parametrize(
    "case", [VECTORS["wire"], VERSION_2["wire"], VERSION_2["seeds"]], ids=["1", "2", "seeds"]
)
def test_the_server_answers_these_bytes(server, case):
    exchanges = case["exchanges"]
    with veilmul.Endpoint(server.address, insecure=True).open() as channel:
        compute = channel.stream_stream(f"/{wire.SERVICE}/Compute")
        replies = compute(bytes.fromhex(exchange["request"]) for exchange in exchanges)
        assert [reply.hex() for reply in replies] == [exchange["reply"] for exchange in exchanges]


def test_a_pad_key():
    case = VECTORS["pad_key"]
    assert Keystream(bytes.fromhex(case["key"])).words(1, 4)[0].tolist() == case["words"]


@pytest.mark.parametrize("case", VECTORS["merkle"])
def test_merkle_roots(case):
    tree = MerkleTree()
    for key, value in case["contents"].items():
        tree.put(key, value.encode())
    assert tree.root.hex() == case["root"]
    if case["contents"]:
        assert [[bit, other.hex()] for bit, other in tree.proof("key 0")] == case["proof_of_key_0"]


def test_the_key_file(home):
    keys, case = Keys.load(None), VECTORS["key"]["id"]
    assert keys.alpha == VECTORS["key"]["alpha"]
    assert keys.pseudonym(case["kind"], case["name"], case["address"]).hex() == case["hash"]


def test_the_pin(home):
    case = VECTORS["model"]
    pin = Trust(Keys.load(None), case["name"], case["address"], level=3)
    with pytest.raises(veilmul.ModelChangedError, match=f"not {case['root']}"):
        pin.require("0" * 64, None)
    pin.require(case["root"], None)


def test_the_bundle_and_its_cache(home):
    case = VECTORS["model"]
    with TappedServer(models=V1 / "models") as host, host.connect() as client:
        model = client.model(case["name"], root=case["root"])
        assert client.stats.messages == 1  # the listing; all else came from the cache
        np.testing.assert_allclose(model(case["x"]), case["y"], atol=1e-4)


def test_the_tenants_file():
    case = VECTORS["tenants"]
    with TappedServer(tenants=Tenants.read(V1 / "tenants.json")) as host:
        with host.connect(token=case["token"]) as client, client.upload([[1.0]]):
            assert host.store.tenant_bytes(case["tenant"]) > 0
        with pytest.raises(veilmul.UnavailableError):
            host.connect(token="another")


def test_the_seal():
    arguments = [str(V1 / "attention" / "data.csv"), "--root", VECTORS["attention"]["data_root"]]
    assert CliRunner().invoke(app, ["verify", *arguments]).exit_code == 0


@pytest.mark.parametrize("plugin", ["user-attention", "skip-attention"])
def test_the_checkpoint_and_its_recipe(home, tmp_path, plugin):
    case, checkpoint = VECTORS["attention"], V1 / "attention" / "checkpoint.safetensors"
    zoo.publish(find_plugin(plugin)(str(checkpoint)), tmp_path / "models" / "tickets")
    with TappedServer(models=tmp_path / "models") as host, host.connect() as client:
        model = Classifier(client, "tickets", root=listed_root(client, "tickets"))
        found = model.probabilities([Example(case["text"])])[0]
    assert model.recipe.data_root == case["data_root"]
    np.testing.assert_allclose(found, case["probabilities"], atol=1e-4)
