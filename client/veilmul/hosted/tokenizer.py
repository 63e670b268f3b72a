"""A hosted model's tokenizer, from data alone. A chat template is code, so none is taken."""

import json
from typing import Any

from veilmul_common.extras import require_extra
from veilmul_common.models.manifest import UnsafeModelError

_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def read_tokenizer(assets: dict[str, bytes]) -> Any:
    require_extra("models", "a tokenizer")
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    try:
        special = json.loads(assets.get("special_tokens.json", b"{}"))
        roles = {role: str(special[role]) for role in _ROLES if role in special}
        backend = Tokenizer.from_buffer(assets["tokenizer.json"])
        return PreTrainedTokenizerFast(tokenizer_object=backend, **roles)
    except BaseException as error:
        # A panic in Rust is no Exception, and its class cannot be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise UnsafeModelError(
            f"the model is refused: its tokenizer is bad: {error!r:.200}"
        ) from None
