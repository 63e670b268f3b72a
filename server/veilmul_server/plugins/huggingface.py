"""Hugging Face checkpoints, from a hub name or a folder."""

import json
from pathlib import Path
from typing import Any

from veilmul_common.errors import InputError
from veilmul_common.extras import require_extra
from veilmul_common.models.language import MODEL_TYPES, TASKS
from veilmul_server.plugins import LanguageModel

_TASK_BY_ENDING = {
    "ForCausalLM": "causal-lm",
    "LMHeadModel": "causal-lm",
    "ForMaskedLM": "masked-lm",
    "ForSequenceClassification": "sequence-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
}


def build(source: str) -> LanguageModel:
    require_extra("models", "the huggingface plugin")
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if config.model_type not in MODEL_TYPES:
            raise InputError(
                f"its type is {config.model_type}, not one of {', '.join(MODEL_TYPES)}"
            )
        architecture = (config.architectures or [""])[0]
        task = next((t for end, t in _TASK_BY_ENDING.items() if architecture.endswith(end)), "base")
        model, report = getattr(transformers, TASKS[task]).from_pretrained(
            source, attn_implementation="sdpa", output_loading_info=True
        )
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load {source}: {error}") from None
    missing = [name for name in report["missing_keys"] if "pooler." not in name or task != "base"]
    if missing:  # transformers would fill them at random
        raise InputError(f"{source} has no values for {', '.join(sorted(missing)[:3])}")
    if report["missing_keys"]:
        model.pooler = None
    if (
        getattr(model, "generation_config", None)
        and model.generation_config.eos_token_id is not None
    ):
        model.config.eos_token_id = model.generation_config.eos_token_id
    return LanguageModel(model, task, tokenizer_files(transformers, source))


def tokenizer_files(transformers: Any, source: str) -> dict[str, bytes]:
    folder = Path(source)
    if folder.is_dir() and not any((*folder.glob("tokenizer*"), *folder.glob("vocab*"))):
        return {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    special = {
        role: text for role, text in tokenizer.special_tokens_map.items() if type(text) is str
    }
    return {
        "tokenizer.json": tokenizer.backend_tokenizer.to_str().encode(),
        "special_tokens.json": json.dumps(special).encode(),
    }
