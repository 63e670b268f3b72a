"""A pin proves consistency, not honesty: bundles that are hostile under their own valid root."""

import json

import numpy as np
import pytest
import torch

import veilmul
import zoo
from harness import TappedServer
from veilmul_common import manifest as manifests
from veilmul_common import models_pb2 as pb
from veilmul_common.models.assembly import assemble, read_tensors
from veilmul_server.hosting.bundle import Bundle
from veilmul_server.hosting.publish import make_bundle


@pytest.fixture(scope="module")
def small():
    return make_bundle(zoo.small(), "test")


@pytest.fixture(scope="module")
def llama():
    return make_bundle(zoo.language("llama"), "test")


@pytest.fixture
def refused(tmp_path, monkeypatch):
    monkeypatch.setenv("VEILMUL_HOME", str(tmp_path / "home"))

    def refused(honest, change, reason):
        manifest = pb.Manifest()
        manifest.CopyFrom(honest.manifest)
        blobs = {name: blob.copy() for name, blob in honest.blobs.items()}
        change(manifest, blobs)
        with monkeypatch.context() as patch:  # this server checks nothing
            patch.setattr(manifests, "read_manifest", lambda *_, **__: honest.manifest)
            Bundle(manifest.SerializeToString(), blobs, "test").write(
                tmp_path / "m" / "bad", replace=True
            )
            host = TappedServer(models=tmp_path / "m")
        with host, host.connect() as client:
            host.tap.record()
            with pytest.raises(veilmul.UnsafeModelError, match=reason):
                client.model("bad")
            assert not host.tap.products
        assert not (tmp_path / "home" / "pins").exists()

    return refused


def value(content):
    if isinstance(content, list):
        return pb.Value(list=pb.Value.List(items=map(value, content)))
    return pb.Value(integer=content) if isinstance(content, int) else content


X, LAST = pb.Value(result=0), "the node before"


def appending(*nodes):
    def change(manifest, _):
        program = manifest.program
        for op, *args in nodes:
            last = pb.Value(result=len(program.inputs) + len(program.nodes) - 1)
            program.nodes.add(op=op, args=[last if arg == LAST else value(arg) for arg in args])

    return change


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (appending(("from_file", pb.Value(text="secrets"))), "unknown op 'from_file'"),
        (appending(("nonzero", X)), "unknown op"),
        (
            appending(("unsqueeze", X, 0), ("lstm", LAST, [X], [X], 1, 1, 1, 1)),
            "cannot run",
        ),
        (appending(("zeros", [2**40])), "more than memory="),
        (appending(("zeros", [1]), ("expand", LAST, [2**40])), "more than memory="),
        (appending(("zeros", [2**27]), ("unbind.int", LAST)), "more than memory="),
        (
            appending(("zeros", [2**20, 1]), ("scaled_dot_product_attention", LAST, LAST, LAST)),
            "more than memory=",
        ),
        (appending(("size.mul", 2**30, 2**30), ("size.mul", LAST, LAST)), "operator on sizes"),
        (appending(("size.mul", [1], 2**40)), "operator on sizes"),
        (appending(("size.floordiv", X, X)), "operator on sizes"),
        (appending(("argmax", X), ("arange", LAST)), "cannot run"),  # a shape from the data
        (appending(("gt.Scalar", X, 0), ("getitem", X, LAST)), "getitem takes"),
        (appending(("sum", X), ("require", LAST)), "cannot run"),
        (appending(("neg", pb.Value(result=99))), "comes after"),
        (appending(("neg", pb.Value(tensor="nothing"))), "does not exist"),
        (appending(("neg", pb.Value(weight="0.weight"))), "does not multiply"),
        (lambda m, _: m.program.outputs.add(value=99), "output does not exist"),
        (lambda m, _: m.program.nodes[0].kwargs["out"].CopyFrom(X), "its own output"),
        (lambda m, _: m.ClearField("program"), "no program"),
        (lambda m, _: m.tensors[0].shape.append(2**30), "more than memory="),
        (lambda m, _: m.matrices[0].weights[0].shape.__setitem__(0, 2**21), "oversized"),
        (lambda m, _: m.matrices[0].weights[0].shape.__setitem__(0, 0), "misshapen"),
        (lambda m, _: setattr(m, "version", 2), "upgrade Veilmul"),
        (lambda _, blobs: blobs["matrix.1"].__setitem__(2, 0x08), "oversized weight"),
        (lambda _, blobs: blobs["scales.0"].view("f8").__setitem__(0, np.nan), "row's scale"),
        (lambda _, blobs: blobs["scales.0"].view("f8").__setitem__(-1, 2.0**900), "column's scale"),
    ],
)
def test_a_hostile_program_or_weight(refused, small, change, reason):
    refused(small, change, reason)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"attn_implementation": "someone/kernel"}, "has the key"),
        ({"_attn_implementation": "someone/kernel"}, "has the key"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "has the key"),
        ({"model_type": "mixtral"}, "its type is not one of"),
        ({"hidden_act": "xielu"}, "hidden_act is unknown"),
        ({"num_hidden_layers": 10**6}, "too large"),
        ({"hidden_size": 2**20}, "does not fit"),
        ({"hidden_size": "wide"}, "config is bad"),
    ],
)
def test_a_hostile_language_config(refused, llama, settings, reason):
    def change(manifest, _):
        config = json.loads(manifest.language_model.config)
        manifest.language_model.config = json.dumps(config | settings)

    refused(llama, change, reason)


def test_an_input_too_large_for_memory_is_refused_before_any_call(small, tmp_path):
    small.write(tmp_path / "small", replace=False)
    with TappedServer(models=tmp_path) as host, host.connect(memory="1 MiB") as client:
        model = client.model("small", root=small.root.hex())
        with pytest.raises(veilmul.InputError, match="more than memory="):
            model(torch.ones(100_000, 6))
        assert client.stats.calls == 0


def run_with(honest, *nodes):
    manifest = pb.Manifest()
    manifest.CopyFrom(honest.manifest)
    appending(*nodes)(manifest, None)
    weights = {w.names[0]: torch.ones(tuple(w.shape)) for m in manifest.matrices for w in m.weights}
    model = assemble(manifest, read_tensors(manifest, honest.blobs.get), weights, 1 << 20)
    return model(torch.full((1, 6), 1e30))


def test_a_constant_that_fails_only_on_values_gets_a_clear_error(small):
    with pytest.raises(veilmul.UnsafeModelError, match="overflow"):
        run_with(small, ("gt.Scalar", X, 0), ("masked_fill.Scalar", X, LAST, pb.Value(real=1e308)))


def test_a_value_too_large_for_a_type_cannot_stop_a_program(small):
    first = len(small.manifest.program.nodes) + 1
    mask, counts = pb.Value(result=first), pb.Value(result=first + 1)
    nodes = ("gt.Scalar", X, 0), ("cumsum", LAST, 1), ("sum", X)
    assert run_with(small, *nodes, ("masked_fill.Tensor", counts, mask, LAST)).shape == (1, 2)
