"""Scoring text in bits per byte."""

import dataclasses
import math
import sys
from collections.abc import Iterable

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from hydra_jax.compilation import REPEATABLE
from hydra_jax.data import Tokenizer, validation_batches
from hydra_jax.errors import HydraError
from hydra_jax.model import LanguageModel

LOSS_CHUNK = 2048


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A model's score on some documents. BOS counts as neither a token nor a byte."""

    bpb: float
    """Bits per UTF-8 byte, which compares across tokenizers."""
    loss: float
    """Nats per token."""
    ppl: float
    tokens: int
    bytes: int
    documents: int


def perplexity(loss: float) -> float:
    """exp(loss), held at the largest float."""
    return math.exp(min(loss, math.log(sys.float_info.max)))


def evaluate(
    model: LanguageModel, tokenizer: Tokenizer, documents: Iterable[str], rows: int, length: int
) -> Evaluation:
    """Scores every token once. The documents are packed end to end and cut into rows, each starting with no context."""
    nats, tokens, size, count = 0.0, 0, 0, 0

    def counted() -> Iterable[str]:
        nonlocal count
        for document in documents:
            count += 1
            yield document

    for batch in validation_batches(counted(), tokenizer, rows=rows, length=length):
        scored = batch[:, 1:] != tokenizer.bos_id
        nats += float(np.asarray(_token_losses(model, batch, tokenizer.bos_id), np.float64)[scored].sum())
        tokens += int(scored.sum())
        size += int(tokenizer.token_bytes[batch[:, 1:]].sum())
    if not size:
        raise HydraError("There is no text to score. Give at least one document that is not empty.")
    return Evaluation(nats / math.log(2) / size, nats / tokens, perplexity(nats / tokens), tokens, size, count)


@jax.jit(compiler_options=REPEATABLE)
def _token_losses(model: LanguageModel, tokens: Int[Array, "rows length+1"], bos: int) -> Float[Array, "rows length"]:
    inputs = tokens[:, :-1], tokens[:, :-1] == bos
    features, _ = model.features(*inputs)
    return model.token_losses(features, model.mixture(features, model.recall(*inputs)), tokens[:, 1:], chunk=LOSS_CHUNK)
