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
    """The memory's share of the probability in predicting the token."""
    loss: Float32[np.ndarray, " length"]
    """The token's loss in nats."""
    backbone_loss: Float32[np.ndarray, " length"]
    """The same without the memory."""


def trace(model: LanguageModel, document: Int32[np.ndarray, " length+1"]) -> MemoryTrace:
    """`document` begins with its BOS, and the model has the memory."""
    return MemoryTrace(*map(np.asarray, _trace(model, document)))


@jax.jit(compiler_options=REPEATABLE)
def _trace(model: LanguageModel, document: Int32[Array, " length+1"]) -> tuple[Array, ...]:
    features, mixture, recall, _ = model.forward(prompt(document[None], None))
    assert recall is not None and mixture is not None and model.codes is not None
    tokens = document[1:]
    features, mixture = jax.tree.map(lambda x: x[0, :-1], (features, mixture))
    strongest = jnp.take_along_axis(mixture.successors, mixture.log_votes.argmax(-1, keepdims=True), -1)[:, 0]
    losses = (model.token_losses(features, votes, tokens, chunk=LOGITS_CHUNK) for votes in (mixture, None))
    recalled = jnp.where(mixture.gate > 0, strongest, -1)
    return tokens, model.codes[tokens], recall.anomaly[0, 1:], recalled, mixture.gate, *losses
