"""Validation during training: packed rows of the training length, on the run's own mesh."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from hydra_jax.compilation import REPEATABLE
from hydra_jax.config import Config
from hydra_jax.data import Tokenizer, validation_batches
from hydra_jax.errors import HydraError
from hydra_jax.htm.branch import Codes
from hydra_jax.inference.evaluation import Evaluation, perplexity, text_bytes
from hydra_jax.mesh import sharding
from hydra_jax.mesh.sharding import ONE_DEVICE, ROWS, WHOLE, Placement
from hydra_jax.model import LanguageModel, Weights
from hydra_jax.model.language_model import assemble, outline

LOSS_CHUNK = 2048


def validate(
    config: Config,
    weights: Weights,
    codes: Codes | None,
    tokenizer: Tokenizer,
    documents: Sequence[str],
    placement: Placement = ONE_DEVICE,
) -> Evaluation:
    """Scores every token once. The documents are packed end to end and cut into rows, each starting with no context."""
    graph, _ = outline(config.model, config.branch, dtype=config.dtype, backend=config.backend)
    nats, tokens, size = 0.0, 0, sum(map(text_bytes, documents))
    for batch in validation_batches(
        documents, tokenizer, rows=config.val_batch * placement.devices, length=config.length
    ):
        losses = token_losses(graph, weights, codes, placement.put(batch, ROWS), tokenizer.bos_id, placement)
        scored = batch[:, 1:] != tokenizer.bos_id
        nats += float(np.asarray(losses, np.float64)[scored].sum())
        tokens += int(scored.sum())
    if not tokens:
        raise HydraError("There is no text to validate on. Give --val-data at least one document that is not empty.")
    loss = nats / tokens
    return Evaluation(nats / math.log(2) / size, loss, perplexity(loss), tokens, size, len(documents))


@jax.jit(static_argnames="placement", compiler_options=REPEATABLE)
def token_losses(
    graph: nnx.GraphDef[LanguageModel],
    weights: Weights,
    codes: Codes | None,
    tokens: Int[Array, "rows length+1"],
    bos: int,
    placement: Placement,
) -> Float[Array, "rows length"]:
    """Every row's losses, on every device."""
    specs = placement.specs(weights)

    def losses(weights: Weights, codes: Codes | None, tokens: Array, bos: int) -> Array:
        dtype = nnx.merge(graph, weights).dtype
        model = assemble(graph, sharding.gather(weights, specs, dtype), codes)
        inputs = tokens[:, :-1], tokens[:, :-1] == bos
        features, _ = model.features(*inputs)
        mixture = model.mixture(features, model.recall(*inputs))
        return placement.all_rows(model.token_losses(features, mixture, tokens[:, 1:], chunk=LOSS_CHUNK))

    return placement.on_shards(losses, (specs, WHOLE, ROWS, WHOLE), WHOLE)(weights, codes, tokens, bos)
