"""Scoring text in bits per byte."""

import dataclasses
import math
import sys
from collections.abc import Iterable

from hydra_jax.base.errors import HydraError
from hydra_jax.data import Tokenizer
from hydra_jax.data.text import repair
from hydra_jax.inference.scoring import score
from hydra_jax.model import LanguageModel


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A model's score on some documents. BOS counts as neither a token nor a byte."""

    bpb: float
    """Bits per UTF-8 byte of the text as it was given, which compares across tokenizers."""
    loss: float
    """Nats per token."""
    ppl: float
    tokens: int
    bytes: int
    documents: int


def perplexity(loss: float) -> float:
    """exp(loss), clamped to the largest float."""
    return math.exp(min(loss, math.log(sys.float_info.max)))


def text_bytes(text: str) -> int:
    """The text's own UTF-8 size. Its tokens can spell more or fewer bytes, if the tokenizer normalises it."""
    return len(text) if text.isascii() else len(repair(text).encode())


def evaluate(
    model: LanguageModel, tokenizer: Tokenizer, documents: Iterable[str], rows: int, length: int
) -> Evaluation:
    """Scores every token once, given all of its document before it. `rows` and `length` change only rounding."""
    nats, tokens, size, count = 0.0, 0, 0, 0

    def counted() -> Iterable[str]:
        nonlocal count, size
        for document in documents:
            count += 1
            size += text_bytes(document)
            yield document

    for part in score(model, tokenizer, counted(), rows, length):
        nats += float(part.losses.sum())
        tokens += len(part.tokens)
    if not tokens:
        raise HydraError("There is no text to score. Give at least one document that is not empty.")
    return Evaluation(nats / math.log(2) / size, nats / tokens, perplexity(nats / tokens), tokens, size, count)
