"""Privacy weights on a pretrained BERT or ViT, which needs no further training."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from veilmul_common.errors import InputError
from veilmul_common.extras import require_extra
from veilmul_server.plugins import TorchModel
from veilmul_server.plugins.huggingface import tokenizer_files

_CLASSIFIERS = ("BertForSequenceClassification", "ViTForImageClassification")
_BASES = {"bert": "BertModel", "vit": "ViTModel"}


class Weighted(nn.Module):
    """A pretrained encoder whose attention takes privacy weights.

    Returns a classifier's logits, or else the first position's state. It reads no other, since a
    marked position's own state still tells of it.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def _run(self, inputs: Tensor, weights: Tensor) -> Tensor:
        # transformers adds a mask with four axes to the scaled scores as it is.
        outputs = self.model(inputs, attention_mask=weights[:, None, None])
        return outputs.logits if "logits" in outputs else outputs.last_hidden_state[:, 0]


class WeightedBert(Weighted):
    """A BERT whose attention takes a privacy weight for each token."""

    def forward(self, input_ids: Tensor, privacy: Tensor) -> Tensor:
        """`privacy` is from `token_weights`, with −∞ for padding."""
        return self._run(input_ids, privacy)


class WeightedVit(Weighted):
    """A ViT whose attention takes a privacy weight for each patch."""

    def forward(self, pixel_values: Tensor, privacy: Tensor) -> Tensor:
        """`privacy` is from `patch_weights`."""
        return self._run(pixel_values, F.pad(privacy, (1, 0)))


def build(source: str) -> TorchModel:
    """The plugin: `source` is a hub name or a folder."""
    require_extra("models", "the pretrained-attention plugin")
    import transformers

    # Or it lists, as if they were faults, the weights of heads that are not used here.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if config.model_type not in _BASES or getattr(config, "is_decoder", False):
            raise InputError("it is neither a BERT encoder nor a ViT")
        head = next((name for name in config.architectures or () if name in _CLASSIFIERS), None)
        model, report = getattr(transformers, head or _BASES[config.model_type]).from_pretrained(
            source,
            attn_implementation="sdpa",
            output_loading_info=True,
            **({} if head else {"add_pooling_layer": False}),
        )
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load {source}: {error}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise InputError(f"{source} has no values for {', '.join(missing[:3])}")
    if config.model_type == "bert":
        example = {"input_ids": torch.arange(8).view(2, 4), "privacy": -torch.eye(2, 4)}
        dynamic = {name: {0: "batch", 1: "length"} for name in example}
        assets = tokenizer_files(transformers, source)
        return TorchModel(WeightedBert(model).eval(), example, dynamic, assets)
    size, patches = config.image_size, (config.image_size // config.patch_size) ** 2
    pixels = torch.linspace(-1, 1, size).expand(2, config.num_channels, size, size).contiguous()
    example = {"pixel_values": pixels, "privacy": -torch.eye(2, patches)}
    return TorchModel(WeightedVit(model).eval(), example, {name: {0: "batch"} for name in example})
