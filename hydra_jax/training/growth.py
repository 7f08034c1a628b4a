"""Giving a trained model more ids, for the role markers of a tokenizer that has no unused ones. No weight, code or
fingerprint of the old ids changes, so neither do their logits, the tables' addresses or any memory's votes."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from hydra_jax.config import Config
from hydra_jax.data import Tokenizer
from hydra_jax.data.roles import OWN
from hydra_jax.htm import HtmState, Retina
from hydra_jax.model import Role, Weights
from hydra_jax.model.abstract import abstract_model


def with_vocabulary(config: Config, size: int) -> Config:
    return dataclasses.replace(config, model=dataclasses.replace(config.model, vocab_size=size))


def can_grow_to(config: Config, size: int) -> bool:
    """Whether gaining markers, with or without some spare ids for them, gives the model this size."""
    return 0 < size - config.model.vocab_size <= len(OWN.markers)


def grown_weights(weights: Weights, config: Config) -> Weights:
    """A source's weights on the host, with a row for each of `config`'s ids.

    A new row is the mean of the old ones, so a new id's share of the head is at most one over their number.
    """

    def grown(role: Role, weight: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
        if role not in (Role.EMBEDDING, Role.HEAD) or len(weight) == config.model.vocab_size:
            return weight
        row = np.asarray(weight).mean(0, np.float64).astype(weight.dtype)
        return np.vstack([weight, np.tile(row, (config.model.vocab_size - len(weight), 1))])

    roles = abstract_model(config).roles
    return {name: jax.tree.map(grown, roles[name], part) for name, part in weights.items()}


def grown_retina(retina: Retina, size: int, tokenizer: Tokenizer) -> Retina:
    """The retina for a tokenizer with markers. New ids get random cells, as tokens that its text lacked did."""
    config, rng = retina.config, np.random.default_rng(retina.config.seed)
    new = [np.sort(rng.choice(config.cells, config.bits, replace=False)) for _ in range(len(retina.fingerprints), size)]
    fingerprints = np.vstack([retina.fingerprints, *new]).astype(np.uint16)
    return dataclasses.replace(
        retina, fingerprints=fingerprints, origin=retina.origin | {"tokenizer": tokenizer.digest}
    )


def grown_memory(memory: HtmState, codes: ArrayLike, retina: Retina) -> HtmState:
    """`memory` on the host with a source's `codes`, and after them those that its pooler gives the new ids."""
    pooler, known, size = jax.device_get(memory.pooler), np.asarray(codes), len(retina.fingerprints)
    if len(known) < size:  # Through XLA, since Mosaic lowers with global state and this may be another thread.
        new = pooler(retina.fingerprints[len(known) :], backend="xla")[..., 0]
        known = np.vstack([known, np.asarray(new, np.uint8)])
    counts = np.pad(memory.counts, (0, size - len(memory.counts)))
    return HtmState._make((pooler, known, counts))
