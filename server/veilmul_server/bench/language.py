"""Publishes a language model with random weights, to be timed."""

import json
import sys
from pathlib import Path

import torch
import transformers

from veilmul_server.engine.selftest import choose_device
from veilmul_server.hosting.publish import make_bundle
from veilmul_server.plugins import LanguageModel

if __name__ == "__main__":
    config = transformers.AutoConfig.for_model(**json.loads(sys.argv[1]))
    with torch.device(choose_device("auto")):  # a CPU takes a minute over 7B random numbers
        model = transformers.AutoModelForCausalLM.from_config(config)
    make_bundle(LanguageModel(model, "causal-lm"), "bench").write(Path(sys.argv[2]), replace=False)
