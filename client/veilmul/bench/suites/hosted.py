"""Hosted language models with a dealer: memory and decoding. With a GPU, a 7B model too."""

import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from veilmul.bench.harness import Bench, MemoryWatch, Row, Table, Timing, held_to, time_once

_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_TINY = dict(zip(_KEYS, (64, 128, 2, 4, 2), strict=True), vocab_size=100)
_1B = dict(zip(_KEYS, (2048, 5632, 22, 32, 4), strict=True))
_7B = dict(zip(_KEYS, (4096, 11008, 32, 32, 32), strict=True))
_PROMPT, _TOKENS = 16, 24

_NOTE = (
    "Level 2, with a dealer; a token's time is the mean after a 16-token prompt, against bfloat16 "
    "PyTorch. memory is the client's peak beyond its libraries and the embedding table. GPT-2 is "
    "the pretrained one; the Llamas have random weights."
)


def run(bench: Bench) -> Iterator[Table]:
    _measure(bench, "tiny", _TINY)  # loads every library and kernel
    models: dict[str, Any] = {"Llama 1B": _1B, "GPT-2": "openai-community/gpt2"}
    if torch.cuda.is_available():
        models["Llama 7B"] = _7B
    models = {"tiny Llama": _TINY} if bench.quick else models
    yield Table("Hosted models", _NOTE, [_measure(bench, *item) for item in models.items()])


def _measure(bench: Bench, name: str, source: Any) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VEILMUL_HOME"] = f"{folder}/.client"  # leaves the user's pins and cache alone
        with held_to(bench.server_cores):
            publish = [sys.executable, "-Pm", "veilmul_server.bench.language"]
            subprocess.run([*publish, json.dumps(source), f"{folder}/model"], check=True)
        with (
            bench.start_server(models=folder) as server,
            bench.start_server(models=folder) as dealer,
        ):
            watch = MemoryWatch()
            with server.connect(level=2, dealer=dealer.endpoint, timeout=600) as client:
                first = time_once(lambda: client.model("model")).wall
                gc.collect()  # that first copy
                start = time.perf_counter()
                model = client.model("model")
                again = time.perf_counter() - start
                ours, calls = _decode(model), client.stats.calls
                tables = sum(
                    x.weight.nbytes for x in model.modules() if type(x) is torch.nn.Embedding
                )
                memory, size = watch.growth - tables, client.models()[0].parameters
    local = _decode(hf.AutoModelForCausalLM.from_config(model.config, dtype=torch.bfloat16).eval())
    return {
        "model": name,
        "first_start_s": first,
        "next_start_s": again,
        "memory_bytes": memory,
        "of_float32_size": memory / (4 * size),
        "trips_a_layer": (calls // (1 + _TOKENS) - 1) // model.config.num_hidden_layers,
        "local_token_s": local.wall,
        "token_s": ours.wall,
        "speedup": local.wall / ours.wall,
        "cpu_ratio": ours.cpu / local.cpu,
    }


@torch.inference_mode()
def _decode(model: Any) -> Timing:
    """The time for one token."""
    prompt, marks = torch.arange(_PROMPT)[None], list[Timing]()

    def mark(_: Tensor, scores: Tensor) -> Tensor:
        marks.append(Timing(time.perf_counter(), time.process_time()))
        return scores

    model.generate(
        prompt, attention_mask=torch.ones_like(prompt), logits_processor=[mark], pad_token_id=0,
        do_sample=False, min_new_tokens=1 + _TOKENS, max_new_tokens=1 + _TOKENS,
    )  # fmt: skip
    return Timing(
        *((last - first) / _TOKENS for first, last in zip(marks[0], marks[-1], strict=True))
    )
