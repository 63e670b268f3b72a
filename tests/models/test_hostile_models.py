"""A pin proves consistency, not honesty: bundles that are hostile under their own valid root."""

import json

import numpy as np
import pytest
import torch

import veilmul
from support import zoo
from support.harness import TappedServer, listed_model
from veilmul_common import models_pb2 as pb
from veilmul_common.models import manifest as manifests
from veilmul_common.models import recurrent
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
                listed_model(client, "bad")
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
        (lambda m, _: m.program.nodes[0].kwargs["pin_memory"].CopyFrom(X), "device or layout"),
        (lambda m, _: m.ClearField("program"), "no program"),
        (lambda m, _: m.tensors[0].shape.append(2**30), "more than memory="),
        (lambda m, _: m.tensors[0].shape.extend([0, 2**30, 2**30]), "bad type or shape"),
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


def test_a_tokenizer_that_makes_its_parser_panic(small, tmp_path):
    normalizer = {"type": "Precompiled", "precompiled_charsmap": "AA=="}
    content = np.frombuffer(json.dumps({"normalizer": normalizer}).encode(), np.uint8)
    manifest = pb.Manifest(assets=[{"name": "tokenizer.json", "size": content.size}])
    manifest.MergeFrom(small.manifest)
    bundle = Bundle(manifest.SerializeToString(), {**small.blobs, "asset.0": content}, "test")
    bundle.write(tmp_path / "bad", replace=False)
    refusal = pytest.raises(veilmul.UnsafeModelError, match="tokenizer is bad: Panic")
    with TappedServer(models=tmp_path) as host, host.connect() as client, refusal:
        listed_model(client, "bad")


def test_the_list_of_a_huge_matrixs_pieces_counts_as_memory():
    matrix = {"groups": 1, "weights": [{"names": ["w"], "shape": [2**20, 2**20]}]}
    with pytest.raises(veilmul.UnsafeModelError, match="more than memory="):
        manifests.read_manifest(
            pb.Manifest(version=1, matrices=[matrix]).SerializeToString(), 2**28
        )


def test_an_input_too_large_for_memory_is_refused_before_any_call(small, tmp_path):
    small.write(tmp_path / "small", replace=False)
    with TappedServer(models=tmp_path) as host, host.connect(memory="1 MiB") as client:
        model = client.model("small", root=small.root.hex())
        with pytest.raises(veilmul.InputError, match="more than memory="):
            model(torch.ones(100_000, 6))
        assert client.stats.calls == 0


def build_with(honest, *nodes, change=lambda _: None):
    manifest = pb.Manifest()
    manifest.CopyFrom(honest.manifest)
    appending(*nodes)(manifest, None)
    change(manifest)
    weights = {w.names[0]: torch.ones(tuple(w.shape)) for m in manifest.matrices for w in m.weights}
    return assemble(manifest, read_tensors(manifest, honest.blobs.get), weights, 1 << 20)


def run_with(honest, *nodes):
    return build_with(honest, *nodes)(torch.full((1, 6), 1e30))


NONE, NO = pb.Value(), pb.Value(flag=False)
BATCH_NORM, ATTENTION = "_native_batch_norm_legit_no_training", "scaled_dot_product_attention"


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([("softmax.int", X, 1, 6)], "dtype of softmax.int"),  # torch takes any integer as a type
        ([("tril", X, -(2**63))], "too large"),
        ([("add.Tensor", 1, 2), ("repeat", LAST, [2**20])], "given no tensor"),
        ([("ones", [1]), (BATCH_NORM, X, NONE, NONE, LAST, LAST, 0, 1)], "do not fit"),
        ([(ATTENTION, X, X, X, NONE, pb.Value(real=0.5))], "do not fit"),
        ([("ones", [1, 1, 3, 3]), ("conv2d", LAST, LAST, NONE, [1], [1, 1, 9])], "do not fit"),
        ([("ones", [1, 1, 1, 1]), ("conv2d", LAST, LAST, NONE, [2**20], [2**20])], "would need"),
        ([("ones", [1, 1, 1]), ("max_pool2d", LAST, [2**20], [1], [2**19])], "would compute"),
        ([("repeat", X, [1] * 10_000)], "too large"),
        ([("getitem", [[[X]]], 0)], "only tensors"),
        ([("zeros", [2**40, 0])], "would need"),
        ([("zeros", [0]), ("chunk", LAST, 2**16)], "would need"),
    ],
)
def test_arguments_that_torch_would_take_are_refused(small, nodes, reason):
    with pytest.raises(veilmul.UnsafeModelError, match=reason):
        build_with(small, *nodes)


def test_a_long_recurrence_is_rehearsed_without_its_steps(small, monkeypatch):
    monkeypatch.setattr(recurrent, "_run_packed", None)
    x, state, weight = (pb.Value(result=len(small.manifest.program.nodes) + n) for n in (1, 2, 3))
    parts = ("ones", [500, 1, 1]), ("ones", [1, 1, 1]), ("ones", [3, 1])
    build_with(small, *parts, ("gru", x, state, [weight, weight], NO, 1, NO, NO))


def test_a_few_rows_of_a_matrix_cost_as_much_as_all_of_it(small):
    def stack(manifest):
        manifest.matrices[0].weights.add(names=["rest"], shape=[2**18, 6])

    with pytest.raises(veilmul.UnsafeModelError, match="would need"):
        build_with(small, change=stack)


def test_a_sliver_does_not_keep_a_large_tensor_alive(small):
    def return_it(manifest):
        manifest.program.outputs[0].value = len(manifest.program.nodes)

    model = build_with(small, ("zeros", [2**17]), ("slice.Tensor", LAST, 0, 0, 1), change=return_it)
    assert model(torch.ones(1, 6)).untyped_storage().nbytes() == 4


def test_what_autograd_would_keep_counts_as_memory(small):
    model, x = build_with(small, ("exp", X), *[("exp", LAST)] * 20), torch.ones(4000, 6)
    model(x)
    with pytest.raises(veilmul.InputError, match="more than memory="):
        model(x.requires_grad_())


def test_a_constant_that_fails_only_on_values_gets_a_clear_error(small):
    with pytest.raises(veilmul.UnsafeModelError, match="overflow"):
        run_with(small, ("gt.Scalar", X, 0), ("masked_fill.Scalar", X, LAST, pb.Value(real=1e308)))


def test_a_value_too_large_for_a_type_cannot_stop_a_program(small):
    first = len(small.manifest.program.nodes) + 1
    mask, counts = pb.Value(result=first), pb.Value(result=first + 1)
    nodes = ("gt.Scalar", X, 0), ("cumsum", LAST, 1), ("sum", X)
    assert run_with(small, *nodes, ("masked_fill.Tensor", counts, mask, LAST)).shape == (1, 2)
