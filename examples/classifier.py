"""The text classifiers of demo.py: a small one that needs no download, or one from Hugging Face."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Classifier:
    model: nn.Module
    tokenize: Callable[[list[str]], torch.Tensor]
    logits: Callable[[torch.Tensor], torch.Tensor]
    labels: dict[int, str]


def load_classifier(name: str | None) -> Classifier:
    return _built_in() if name is None else _pretrained(name)


def _built_in() -> Classifier:
    """A transformer over bytes. Its weights are random, so its answers mean nothing."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, nhead=4, dim_feedforward=512, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(256, 128), nn.TransformerEncoder(layer, 4), nn.Linear(128, 2)
    )
    model.eval().requires_grad_(False)

    def tokenize(sentences: list[str]) -> torch.Tensor:
        rows = [torch.tensor(list(sentence.encode()[:512])) for sentence in sentences]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True)

    return Classifier(model, tokenize, lambda tokens: model(tokens).mean(1), {0: "0", 1: "1"})


def _pretrained(name: str) -> Classifier:
    try:
        import transformers
    except ImportError:
        sys.exit("--model needs the transformers package: pip install transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the model {name!r}: {error}")
    model.eval().requires_grad_(False)

    def tokenize(sentences: list[str]) -> torch.Tensor:
        return torch.tensor(tokenizer(sentences, padding=True, truncation=True)["input_ids"])

    def logits(tokens: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = model(tokens, attention_mask=tokens != tokenizer.pad_token_id).logits
        return result

    return Classifier(model, tokenize, logits, model.config.id2label)
