"""Made-up inputs, for timing steps without any data."""

import itertools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt16

from hydra_jax.config import Config
from hydra_jax.data import Position, TokenBatch
from hydra_jax.runtime.sharding import ONE_DEVICE, ROWS, Placement

MEAN_DOCUMENT = 400


def batch(config: Config, placement: Placement = ONE_DEVICE) -> TokenBatch:
    """Documents whose tokens follow Zipf's law, as those of text do."""
    random, shape = np.random.default_rng(0), (config.batch, config.length + 1)
    frequencies = 1 / np.arange(1, config.model.vocab_size + 1)
    tokens = random.choice(len(frequencies), shape, p=frequencies / frequencies.sum())
    bos = len(frequencies) - 1
    tokens[random.random(shape) < 1 / MEAN_DOCUMENT] = bos
    return placement.put(TokenBatch.of_text(tokens.astype(np.int32), bos), ROWS)


def batches(config: Config, placement: Placement = ONE_DEVICE) -> Iterator[tuple[TokenBatch, Position, float]]:
    """One `batch` again and again, as `read_ahead` would give it."""
    return itertools.repeat((batch(config, placement), {}, 0.0))


def fingerprints(config: Config) -> UInt16[Array, "vocab bits"]:
    """Random cells for each token."""
    shape = config.model.vocab_size, config.htm.retina.bits
    return jnp.asarray(np.random.default_rng(0).integers(config.htm.retina.cells, size=shape, dtype=np.uint16))
