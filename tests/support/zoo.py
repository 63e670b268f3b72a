"""Small models to host."""

import torch
import transformers as hf
from torch import nn

from veilmul_server.hosting.publish import make_bundle
from veilmul_server.plugins import LanguageModel, TorchModel


class Tagger(nn.Module):
    """One of each kind of layer."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.recur = nn.LSTM(16, 8, bidirectional=True, batch_first=True)
        self.encode = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)
        self.convolve, self.norm = (
            nn.Conv1d(16, 16, 3, padding="same", groups=2),
            nn.BatchNorm1d(16),
        )
        self.gate, self.value, self.head = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 50)
        self.head.weight = self.embed.weight

    def forward(self, ids, extra):
        x = self.recur(self.embed(ids) + extra[:, None])[0]
        x = self.encode(x, src_key_padding_mask=ids == 0)
        x = self.norm(self.convolve(x.transpose(1, 2))).relu_().transpose(1, 2)
        x = self.gate(x).sigmoid() * self.value(x)
        return {"logits": self.head(x), "pooled": x.mean(1)}

    @staticmethod
    def inputs(batch, length):
        return {"ids": torch.randint(1, 50, (batch, length)), "extra": torch.randn(batch, 16)}

    @staticmethod
    def calls(length):
        return 2 * (1 + length) + 4 + 1 + 1 + 1


def tagger():
    torch.manual_seed(0)
    dynamic = {"ids": {0: "batch", 1: "length"}, "extra": {0: "batch"}}
    return TorchModel(Tagger(), Tagger.inputs(2, 5), dynamic, {"notes.txt": b"hello"})


def small(seed=0):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 2))
    return TorchModel(module, {"input": torch.randn(2, 6)}, {"input": {0: "batch"}})


SIZES = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = {**SIZES, "intermediate_size": 48}
DECODER = {**ENCODER, "num_key_value_heads": 2, "initializer_range": 0.3}
LANGUAGE = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, initializer_range=0.3)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, tie_word_embeddings=True)),
    "mistral": lambda: hf.MistralForCausalLM(hf.MistralConfig(**DECODER, sliding_window=4)),
    "qwen2": lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**DECODER)),
    "bert": lambda: hf.BertForTokenClassification(hf.BertConfig(**ENCODER, num_labels=5)),
    "roberta": lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**ENCODER)),
    "xlm-roberta": lambda: hf.XLMRobertaModel(
        hf.XLMRobertaConfig(**ENCODER), add_pooling_layer=False
    ),
    "distilbert": lambda: hf.DistilBertForSequenceClassification(
        hf.DistilBertConfig(**SIZES, hidden_dim=48)
    ),
}


def language(kind, task="causal-lm"):
    torch.manual_seed(0)
    return LanguageModel(LANGUAGE[kind](), task)


def publish(model, folder):
    bundle = make_bundle(model, "test")
    bundle.write(folder, replace=True)
    return bundle
