"""Validation during training: packed rows of the training length, on the run's own mesh."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from hydra_jax.base.errors import HydraError
from hydra_jax.config import Config
from hydra_jax.data import TokenBatch, Tokenizer, validation_batches
from hydra_jax.htm.branch import Codes
from hydra_jax.htm.spelling import first_spelt_alike
from hydra_jax.inference.evaluation import Evaluation, perplexity, text_bytes
from hydra_jax.model import LanguageModel, Weights
from hydra_jax.model.abstract import AbstractModel, abstract_model, assemble
from hydra_jax.runtime import sharding
from hydra_jax.runtime.compilation import REPEATABLE
from hydra_jax.runtime.sharding import ONE_DEVICE, ROWS, WHOLE, Placement
from hydra_jax.training.start import Run

LOSS_CHUNK = 2048
MOST_PASSES = 4
"""A validation batch has at most the rows of this many training passes. More would gain no speed, and may not fit."""


def validator(run: Run, placement: Placement) -> Callable[[Weights, Codes | None], Evaluation]:
    """Reads the validation text now, so that a fault in it costs no step."""
    rows = run.config.batch // placement.devices // run.config.passes_on(placement.devices)
    config = dataclasses.replace(run.config, val_batch=min(run.config.val_batch, MOST_PASSES * rows))
    documents = run.corpus.validation(config.val_bytes)
    return lambda weights, codes: validate(config, weights, codes, run.tokenizer, documents, placement)


def validate(
    config: Config,
    weights: Weights,
    codes: Codes | None,
    tokenizer: Tokenizer,
    documents: Sequence[str],
    placement: Placement = ONE_DEVICE,
) -> Evaluation:
    """Scores every token once. The documents are packed end to end and cut into rows, each starting with no context."""
    graph, rows = abstract_model(config, config.dtype, config.backend).graph, config.val_batch * placement.devices
    nats, tokens, size = 0.0, 0, sum(map(text_bytes, documents))
    alike = placement.put(first_spelt_alike(tokenizer, config.model.vocab_size))
    for ids in validation_batches(documents, tokenizer, rows=rows, length=config.length):
        batch = TokenBatch.of_text(ids, tokenizer.bos_id)
        losses = token_losses(graph, weights, codes, placement.put(batch, ROWS), placement, alike)
        nats += float(np.asarray(losses, np.float64)[batch.weights > 0].sum())
        tokens += int(np.count_nonzero(batch.weights))
    if not tokens:
        raise HydraError("There is no text to validate on. Give --val-data at least one document that is not empty.")
    loss = nats / tokens
    return Evaluation(nats / math.log(2) / size, loss, perplexity(loss), tokens, size, len(documents))


@jax.jit(static_argnames="placement", compiler_options=REPEATABLE)
def token_losses(
    graph: nnx.GraphDef[LanguageModel],
    weights: Weights,
    codes: Codes | None,
    batch: TokenBatch,
    placement: Placement,
    alike: Int[Array, " vocab"] | None = None,
) -> Float[Array, "rows length"]:
    """Every row's losses, on every device."""
    model = assemble(graph, weights)
    specs, dtype = placement.specs(weights, AbstractModel.of(model).large), model.dtype

    def losses(weights: Weights, codes: Codes | None, alike: Array | None, batch: TokenBatch) -> Array:
        model = assemble(graph, sharding.gather(weights, specs, dtype), codes)
        model.fold_spellings(alike)
        features, mixture, *_ = model.forward(batch)
        return placement.all_rows(model.token_losses(features, mixture, batch.targets, chunk=LOSS_CHUNK))

    return placement.on_shards(losses, (specs, WHOLE, WHOLE, ROWS), WHOLE)(weights, codes, alike, batch)
