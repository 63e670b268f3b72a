"""Building a transformers model from a config that may come from an adversary.

`trust_remote_code=False` is not enough, since a config can name attention code on the Hub. So the
model's type, its task and the config's keys all come from closed lists.
"""

import functools
import json
from typing import Any

import torch
from torch import Tensor, nn

from veilmul_common import models_pb2 as pb
from veilmul_common.errors import InputError
from veilmul_common.extras import require_extra
from veilmul_common.models.faults import clamped, deferred_errors
from veilmul_common.models.manifest import UnsafeModelError, require

MODEL_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta", "gpt2", "llama", "mistral", "qwen2")
TASKS = {
    "base": "AutoModel",
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "sequence-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
}
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers")
_ACTIVATION_KEYS = ("hidden_act", "activation", "activation_function")
_OTHER_KEYS = """
    model_type vocab_size type_vocab_size hidden_size intermediate_size head_dim num_attention_heads
    num_key_value_heads max_position_embeddings layer_norm_eps rms_norm_eps attention_bias mlp_bias
    rope_parameters sliding_window use_sliding_window max_window_layers layer_types is_decoder
    dim hidden_dim n_heads sinusoidal_pos_embds n_embd n_head n_inner n_positions layer_norm_epsilon
    scale_attn_weights scale_attn_by_inverse_layer_idx tie_word_embeddings use_cache
    bos_token_id eos_token_id pad_token_id id2label label2id
"""
CONFIG_KEYS = frozenset((*_LAYER_COUNTS, *_ACTIVATION_KEYS, *_OTHER_KEYS.split()))

_ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish")
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_LAYER_TYPES = ("full_attention", "sliding_attention")
_MOST_LAYERS = 256
_LARGEST_NUMBER = 1 << 27


def build_language_model(description: pb.LanguageModel, stored: dict[str, Tensor]) -> nn.Module:
    config = _checked_config(description)
    require_extra("models", "a language model")
    import transformers

    try:
        with torch.device("meta"):
            model = getattr(transformers, TASKS[description.task]).from_config(
                transformers.AutoConfig.for_model(**config),
                attn_implementation="sdpa",
                dtype=torch.float32,
            )
    except Exception as error:  # transformers raises many kinds
        raise UnsafeModelError(f"the model is refused: its config is bad: {error!r:.300}") from None
    if getattr(model.base_model, "pooler", None) and not any("pooler." in name for name in stored):
        model.base_model.pooler = None
    _fill(model, stored)
    _defer_errors(model)
    return model.eval()


def _checked_config(description: pb.LanguageModel) -> dict[str, Any]:
    try:
        config = json.loads(description.config)
    except (ValueError, RecursionError):
        config = None
    require(isinstance(config, dict) and description.task in TASKS, "its config or task is bad")
    require(
        config.get("model_type") in MODEL_TYPES, "its type is not one of " + ", ".join(MODEL_TYPES)
    )
    for key, value in config.items():
        require(key in CONFIG_KEYS, f"its config has the key {key[:60]!r}")
        most = _MOST_LAYERS if key in _LAYER_COUNTS else _LARGEST_NUMBER
        require(not isinstance(value, int | float) or abs(value) <= most, f"its {key} is too large")
        require(key not in _ACTIVATION_KEYS or value in _ACTIVATIONS, f"its {key} is unknown")
    rope, layers = config.get("rope_parameters") or {}, config.get("layer_types") or []
    require(isinstance(rope, dict) and isinstance(layers, list), "its config is misshapen")
    require(
        rope.get("rope_type", rope.get("type", "default")) in _ROPE_TYPES, "its rope is unknown"
    )
    require(all(kind in _LAYER_TYPES for kind in layers), "a layer's type is unknown")
    return config


def _fill(model: nn.Module, stored: dict[str, Tensor]) -> None:
    """Every parameter and buffer comes from the manifest, so the config can allocate nothing."""
    blanks: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    for name, blank in (blanks | dict(model.named_buffers(remove_duplicate=False))).items():
        value = stored.get(name)
        fits = value is not None and (value.shape, value.dtype) == (blank.shape, blank.dtype)
        require(fits, f"its {name} is missing or does not fit its config")
        path, _, attribute = name.rpartition(".")
        value = nn.Parameter(stored[name], requires_grad=False) if name in blanks else stored[name]
        setattr(model.get_submodule(path), attribute, value)


def _defer_errors(model: Any) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Embedding):
            layer.register_forward_pre_hook(
                lambda table, ids: clamped(ids[0], table.num_embeddings)
            )
    config, forward = model.config, model.forward
    longest = None
    if "roberta" in config.model_type:
        # Its positions are counted from the tokens, so the limit would depend on them.
        require(
            type(config.pad_token_id) is int and config.pad_token_id >= 0, "it has no pad token"
        )
        longest = config.max_position_embeddings - config.pad_token_id - 1

    @functools.wraps(forward)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        ids = args[0] if args else kwargs.get("input_ids")
        if longest is not None and ids is not None and ids.shape[-1] > longest:
            raise InputError(f"the model takes at most {longest} tokens, got {ids.shape[-1]}")
        with deferred_errors():
            return forward(*args, **kwargs)

    model.forward = guarded
