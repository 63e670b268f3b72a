"""Full-size networks, and pretrained ones on real photographs and text. These download models."""

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers as hf
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_sample_images

from support import zoo
from support.harness import TappedServer, listed_model, relative_error
from veilmul.bench import networks
from veilmul_server.plugins import huggingface

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

TEXTS = [
    "The European Central Bank in Frankfurt left its rates unchanged on Thursday, and shares in "
    "Paris and Milan rose as investors read the statement for signs of a cut later in the year.",
    "Please move four hundred pounds from my savings account to my landlord in Leeds.",
    "Ada Lovelace wrote notes on the Analytical Engine of Charles Babbage in London, and they "
    "describe how a machine could work through a long calculation without human help.",
    "Exports from Japan to Brazil fell last quarter, while the price of coffee doubled.",
]


@pytest.fixture
def host():
    with TappedServer() as host:  # a server of its own, which takes these large matrices with it
        yield host


def assert_agrees(host, model, inputs, level, calls=None):
    """At level 3, all linear layers are hidden and remote. Hints would only add to the time."""
    inputs = inputs if isinstance(inputs, dict) else {"": inputs}
    arguments = [inputs.pop("")] if "" in inputs else []
    placement = "all" if level == 3 else "auto"
    with host.connect(level=level, timeout=600) as client, torch.no_grad():
        remote = client.offload(model, placement=placement, pads="precomputed")
        found, wanted = (networks.logits(each(*arguments, **inputs)) for each in (remote, model))
        assert client.stats.calls == calls[level]
    if "attention_mask" in inputs:
        found, wanted = (y[inputs["attention_mask"].bool()] for y in (found, wanted))
    print(f"error {relative_error(found, wanted):.1e}")
    assert relative_error(found, wanted) < (1e-3 if level == 2 else 3e-3)
    assert (found.argmax(-1) == wanted.argmax(-1)).float().mean() >= 0.99


@pytest.mark.parametrize("level", [2, 3])
@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("VGG-13", {2: 12, 3: 3}),
        ("VGG-16", {2: 15, 3: 3}),
        ("VGG-19", {2: 18, 3: 3}),
        ("ResNet-50", {2: 54, 3: 1}),
        ("ResNet-101", {2: 105, 3: 1}),
        ("MobileNet", {2: 13, 3: 1}),
        ("LSTM-CRF", {2: 1, 3: 1 + 2 * 32 + 1}),
        ("BERT-CRF", {2: 48, 3: 49}),
    ],
)
def test_architectures(host, name, calls, level):
    assert_agrees(host, *networks.build(name, batch=2, side=64, tokens=32), level, calls)


def photographs():
    images = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    return F.interpolate(images.permute(0, 3, 1, 2) / 255, 224, mode="bilinear", antialias=True)


def normalised(images):
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    return (images - mean) / deviation


def pretrained_vgg():
    state = safetensors.torch.load_file(hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors"))
    for old, new in (("pre_logits.fc1", 0), ("pre_logits.fc2", 2), ("head.fc", 4)):
        state[f"classifier.{new}.weight"] = state.pop(f"{old}.weight").flatten(1)
        state[f"classifier.{new}.bias"] = state.pop(f"{old}.bias")
    model = networks.Vgg(16)
    model.load_state_dict(state)
    return model.eval(), normalised(photographs())


def vision(name, prepare):
    return hf.AutoModelForImageClassification.from_pretrained(name), prepare(photographs())


def text(kind, name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return kind.from_pretrained(name), dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


PRETRAINED = {
    "ResNet-50": (lambda: vision("microsoft/resnet-50", normalised), {2: 54, 3: 1}),
    "VGG-16": (pretrained_vgg, {2: 15, 3: 3}),
    "ViT": (lambda: vision("google/vit-base-patch16-224", lambda x: 2 * x - 1), {2: 50, 3: 49}),
    "BERT-NER": (
        lambda: text(hf.AutoModelForTokenClassification, "dslim/bert-base-NER"),
        {2: 48, 3: 49},
    ),
    "GPT-2": (lambda: text(hf.AutoModelForCausalLM, "openai-community/gpt2"), {2: 49, 3: 49}),
}


@pytest.mark.parametrize("level", [2, 3])
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained(host, name, level):
    load, calls = PRETRAINED[name]
    assert_agrees(host, *load(), level, calls)


def test_real_activations_raise_no_false_alarm(host):
    model, inputs = PRETRAINED["GPT-2"][0]()
    seen = {}
    for layer in model.transformer.h[2].modules():  # the block with the largest outliers
        if type(layer).__name__ == "Conv1D":
            layer.register_forward_pre_hook(lambda layer, x: seen.update({layer: x[0].detach()}))
    model(**inputs)
    with host.connect(level=3) as client:
        for layer, x in seen.items():
            w = layer.weight.detach().T
            for matrix in (w, w * (w.abs() > w.abs().median()), torch.eye(w.shape[1])):
                found = client.upload(matrix, pads="precomputed")(x)
                assert relative_error(found, x @ matrix.T) < 3e-3
    assert len(seen) == 4


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_hosted_greedy_output_is_the_local_models(name, tmp_path):
    built = huggingface.build(name)
    zoo.publish(built, tmp_path / "model")
    settings = {"max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    with (
        TappedServer(models=tmp_path) as host,
        TappedServer(models=tmp_path) as dealer,
        host.connect(dealer=dealer.address, timeout=600) as client,
    ):
        model, own_tokenizer = listed_model(client, "model"), hf.AutoTokenizer.from_pretrained(name)
        for prompt in ("The bank raised its interest rate because", TEXTS[1]):
            ids = model.tokenizer(prompt, return_tensors="pt").input_ids
            assert ids[0].tolist() == own_tokenizer(prompt).input_ids
            before, found = client.stats.calls, model.generate(ids, **settings)
            assert torch.equal(found, built.model.generate(ids, **settings))
            per_token = 4 * model.config.num_hidden_layers + 1
            assert client.stats.calls - before == per_token * (found.shape[1] - ids.shape[1])
