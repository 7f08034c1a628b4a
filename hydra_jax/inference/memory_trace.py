"""What the memory does at each token of a text."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, UInt8

from hydra_jax.inference.scoring import LOGITS_CHUNK
from hydra_jax.model import LanguageModel
from hydra_jax.model.language_model import prompt
from hydra_jax.runtime.compilation import REPEATABLE


class MemoryTrace(NamedTuple):
    """An entry for each token of a document. Its BOS has none."""

    tokens: Int32[np.ndarray, " length"]
    columns: UInt8[np.ndarray, "length groups"]
    """The token's active column in each group of the spatial pooler."""
    anomaly: Float32[np.ndarray, " length"]
    """The share of those columns that the memory did not predict."""
    recalled: Int32[np.ndarray, " length"]
    """The token that the memory's strongest vote expected here, or -1 if it had no vote."""
    gate: Float32[np.ndarray, " length"]
    """The HTM's share of the probability in predicting the token."""
    loss: Float32[np.ndarray, " length"]
    """The token's loss in nats."""
    backbone_loss: Float32[np.ndarray, " length"]
    """The same under the head alone, without what the pointer and the HTM mix into the output."""


def trace(model: LanguageModel, document: Int32[np.ndarray, " length+1"]) -> MemoryTrace:
    """`document` begins with its BOS, and the model has the memory."""
    return MemoryTrace(*map(np.asarray, _trace(model, document)))


@jax.jit(compiler_options=REPEATABLE)
def _trace(model: LanguageModel, document: Int32[Array, " length+1"]) -> tuple[Array, ...]:
    features, mixture, recall, _ = model.forward(prompt(document[None], None))
    votes, targets = mixture.htm, jnp.roll(document, -1)[None]
    assert recall is not None and votes is not None and model.codes is not None
    strongest = jnp.take_along_axis(votes.successors, votes.log_votes.argmax(-1, keepdims=True), -1)[..., 0]
    losses = (model.token_losses(features, mixed, targets, chunk=LOGITS_CHUNK) for mixed in (mixture, None))
    predictions = (each[0, :-1] for each in (jnp.where(votes.gate > 0, strongest, -1), votes.gate, *losses))
    return document[1:], model.codes[document[1:]], recall.anomaly[0, 1:], *predictions
