"""Well-known networks with random weights, and an input for each."""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

_VGG_BLOCKS = {13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
_RESNET_BLOCKS = {50: [3, 4, 6, 3], 101: [3, 4, 23, 3]}
_TAGS = 9


class Vgg(nn.Module):
    """A VGG image classifier of 13, 16 or 19 layers."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.features, channels = nn.Sequential(), 3
        for count, width in zip(_VGG_BLOCKS[depth], (64, 128, 256, 512, 512), strict=True):
            for _ in range(count):
                self.features.extend([nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(True)])
                channels = width
            self.features.append(nn.MaxPool2d(2))
        self.pool = nn.AdaptiveAvgPool2d(7)
        self.classifier = nn.Sequential(
            nn.Linear(512 * 49, 4096),
            nn.ReLU(),
            nn.Linear(4096, 4096),
            nn.ReLU(),
            nn.Linear(4096, 1000),
        )
        for layer in self.features:
            if isinstance(layer, nn.Conv2d):  # or the signal dies out before the logits
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.pool(self.features(images)).flatten(1))


class Crf(nn.Module):
    """A sequence tagger: an encoder, then each tag's score over the best path through it."""

    def __init__(self, encoder: nn.Module, width: int) -> None:
        super().__init__()
        self.encoder, self.emit = encoder, nn.Linear(width, _TAGS)
        self.transitions = nn.Parameter(torch.randn(_TAGS, _TAGS) / 10)

    def forward(self, ids: Tensor) -> Tensor:
        emissions = self.emit(self.encoder(ids)[0])
        before = self._best(emissions, self.transitions)
        after = self._best(emissions.flip(1), self.transitions.T).flip(1)
        return (before + emissions + after).log_softmax(-1)

    @staticmethod
    def _best(emissions: Tensor, transitions: Tensor) -> Tensor:
        scores = [torch.zeros_like(emissions[:, 0])]
        for step in emissions.unbind(1)[:-1]:
            scores.append(((scores[-1] + step)[:, :, None] + transitions).amax(1))
        return torch.stack(scores, 1)


def _resnet(depth: int) -> nn.Module:
    model = hf.ResNetForImageClassification(
        hf.ResNetConfig(depths=_RESNET_BLOCKS[depth], num_labels=1000)
    )
    for name, weight in model.named_parameters():
        if name.endswith("layer.2.normalization.weight"):
            nn.init.constant_(weight, 0.2)  # as in a trained one; at 1, it is chaotic
    return model


def _lstm() -> nn.Module:
    lstm = nn.LSTM(300, 512, bidirectional=True, batch_first=True)
    return Crf(nn.Sequential(nn.Embedding(30_000, 300), lstm), 1024)


IMAGE_MODELS: dict[str, Callable[[], nn.Module]] = {
    "VGG-13": lambda: Vgg(13),
    "VGG-16": lambda: Vgg(16),
    "VGG-19": lambda: Vgg(19),
    "ResNet-50": lambda: _resnet(50),
    "ResNet-101": lambda: _resnet(101),
    "MobileNet": lambda: hf.MobileNetV1ForImageClassification(
        hf.MobileNetV1Config(num_labels=1000)
    ),
    "ViT-base": lambda: hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)),
}
TEXT_MODELS: dict[str, Callable[[], nn.Module]] = {
    "LSTM-CRF": _lstm,
    "BERT-CRF": lambda: Crf(hf.BertModel(hf.BertConfig(), add_pooling_layer=False), 768),
    "GPT-2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False)),
}


def build(
    name: str, batch: int = 1, side: int = 224, tokens: int = 128
) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    if name in TEXT_MODELS:
        return TEXT_MODELS[name]().eval(), torch.randint(30_000, (batch, tokens))
    model = IMAGE_MODELS[name]()
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:  # untouched statistics would leave MobileNet's logits near 1e-20
        with torch.no_grad():
            model.train()(torch.randn(4, 3, side, side))
    return model.eval(), torch.randn(batch, 3, side, side)


def logits(outputs: Any) -> Tensor:
    return getattr(outputs, "logits", outputs).detach()
