"""What the memory does at each token of a text."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, UInt8
from numpy.typing import NDArray

from hydra_jax.htm.long_term import VOTES
from hydra_jax.inference.scoring import LOGITS_CHUNK
from hydra_jax.model import LanguageModel
from hydra_jax.model.language_model import prompt
from hydra_jax.runtime.compilation import REPEATABLE

SOURCES = np.array(["", "document", "taught"])


class _Fields(NamedTuple):
    tokens: Int32[np.ndarray, " length"]
    columns: UInt8[np.ndarray, "length groups"]
    """The token's active column in each group of the spatial pooler."""
    anomaly: Float32[np.ndarray, " length"]
    """The share of those columns that the short-term memory did not predict."""
    recalled: Int32[np.ndarray, " length"]
    """The token that the HTM expected here, by the strongest vote of its strongest part, or -1 if it had no vote."""
    gate: Float32[np.ndarray, " length"]
    """The HTM's share of the probability in predicting the token."""
    loss: Float32[np.ndarray, " length"]
    """The token's loss in nats."""
    backbone_loss: Float32[np.ndarray, " length"]
    """The same under the head alone, without what the pointer and the HTM mix into the output."""


class MemoryTrace(_Fields):
    """An entry for each token of a document. Its BOS has none. It unpacks into seven arrays, and has three more."""

    source: NDArray[np.str_]
    """Where `recalled` came from: "document", "taught", or "" if there was no vote."""
    taught_gate: Float32[np.ndarray, " length"]
    """The part of `gate` that went to taught text."""
    long_term_anomaly: Float32[np.ndarray, " length"]
    """The share of context lengths at which no long-term memory knew the tokens up to this one."""


def trace(model: LanguageModel, document: Int32[np.ndarray, " length+1"]) -> MemoryTrace:
    """`document` begins with its BOS, and the model has the memory."""
    *fields, source, taught_gate, anomaly = map(np.asarray, _trace(model, document))
    traced = MemoryTrace(*fields)
    traced.source, traced.taught_gate, traced.long_term_anomaly = SOURCES[source], taught_gate, anomaly
    return traced


@jax.jit(compiler_options=REPEATABLE)
def _trace(model: LanguageModel, document: Int32[Array, " length+1"]) -> tuple[Array, ...]:
    features, mixture, recall, _ = model.forward(prompt(document[None], None))
    near, far, targets = mixture.htm, mixture.long_term, jnp.roll(document, -1)[None]
    assert recall is not None and near is not None and model.codes is not None
    sources, _ = model.recall_long_term(document[None], jnp.arange(len(document))[None], None)
    parts = [(near.log_votes, near.successors)]
    if far is not None:
        each = (jnp.split(votes, votes.shape[-1] // VOTES, axis=-1) for votes in far[1:])
        parts = [(near.log_votes + far.log_keep[..., None], near.successors), *zip(*each, strict=True)]
    shares = jnp.stack([jnp.exp(votes).sum(-1) for votes, _ in parts])
    expected = jnp.stack(
        [jnp.take_along_axis(tokens, votes.argmax(-1)[..., None], -1)[..., 0] for votes, tokens in parts]
    )
    gate, strongest = -jnp.expm1(near.log_keep + (0 if far is None else far.log_keep)), shares.argmax(0)
    is_taught = (jnp.arange(len(parts)) == len(parts) - 1) & (model.taught is not None)
    predictions = (
        jnp.where(gate > 0, jnp.take_along_axis(expected, strongest[None], 0)[0], -1),
        gate,
        *(model.token_losses(features, mixed, targets, chunk=LOGITS_CHUNK) for mixed in (mixture, None)),
        jnp.where(gate > 0, 1 + is_taught[strongest], 0),
        shares[-1] * is_taught[-1],
    )
    unknown = jnp.stack([jnp.ones(targets.shape), *(votes.anomaly for votes in sources)]).min(0)
    seen = document[1:], model.codes[document[1:]], recall.anomaly[0, 1:]
    return *seen, *(each[0, :-1] for each in predictions), unknown[0, 1:]
