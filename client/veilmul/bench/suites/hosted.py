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

from veilmul.bench.harness import Bench, MemoryWatch, ResultTable, Row, Timing, held_to, time_once


def _llama(width: int, inner: int, layers: int, heads: int, key_heads: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
    }


_TINY = _llama(64, 128, 2, 4, 2) | {"vocab_size": 100}
_1B, _7B = _llama(2048, 5632, 22, 32, 4), _llama(4096, 11008, 32, 32, 32)
_PROMPT, _TOKENS = 16, 24

_NOTE = (
    "Level 2, with a dealer; a token's time is the mean after a 16-token prompt, against bfloat16 "
    "PyTorch. memory is the client's peak beyond its libraries and the embedding table. All have "
    "random weights."
)


def run(bench: Bench) -> Iterator[ResultTable]:
    _measure(bench, "tiny", _TINY)  # loads every library and kernel
    models = {"Llama 1B": _1B, "GPT-2": {"model_type": "gpt2"}}
    if torch.cuda.is_available():
        models["Llama 7B"] = _7B
    models = {"tiny Llama": _TINY} if bench.quick else models
    yield ResultTable("Hosted models", _NOTE, [_measure(bench, *item) for item in models.items()])


def _measure(bench: Bench, name: str, source: dict[str, Any]) -> Row:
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
                root = client.models()[0].root  # of a model that was made just now, and here
                first = time_once(lambda: client.model("model", root=root)).wall
                gc.collect()  # that first copy
                start = time.perf_counter()
                model = client.model("model")
                again = time.perf_counter() - start
                ours, calls = _decode(model), client.stats.calls
                tables = sum(
                    x.weight.nbytes for x in model.modules() if type(x) is torch.nn.Embedding
                )
                memory, size = watch.growth(beyond=tables), client.models()[0].parameters
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # only to fill it sooner
        plain = hf.AutoModelForCausalLM.from_config(model.config, dtype=torch.bfloat16)
    local = _decode(plain.cpu().eval())
    return {
        "model": name,
        "first_start_s": first,
        "next_start_s": again,
        "memory_bytes": memory,
        "of_float32_size": memory and memory / (4 * size),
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
