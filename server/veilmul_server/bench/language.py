"""Publishes a model to time: a hub name, or a Llama config with random weights."""

import json
import sys
from pathlib import Path

import transformers

from veilmul_server.hosting.publish import make_bundle
from veilmul_server.plugins import LanguageModel, huggingface

if __name__ == "__main__":
    source, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
    if isinstance(source, str):
        model = huggingface.build(source)
    else:
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**source))
        model = LanguageModel(llama, "causal-lm")
    make_bundle(model, "bench").write(folder, replace=False)
