"""The hierarchical temporal memory: an SDR retina, a spatial pooler, a temporal memory, and their readout.

Each part works alone (`Retina`, `SpatialPooler`, `TemporalMemory`). A model uses them together:

    retina = retina_for(corpus, tokenizer, config.retina, run / "retina.npz")
    state = initial_state(config, retina.fingerprints, seed)
    for batch, recalled, state in with_recall(batches, config, state, retina.fingerprints, step=0, bos=bos):
        mixture = readout(hidden, recalled)  # a `Readout`, which is part of the model
        losses = mixture.at(targets).losses(backbone_losses)

    recalled = recall(config, state.codes, tokens, starts)  # evaluation; `recall_from` carries the memory along
    log_probabilities = readout(hidden, recalled).log_probabilities(backbone_logits)
"""

from hydra_jax.config.htm import HtmConfig, PoolerConfig, RetinaConfig
from hydra_jax.htm.branch import (
    HtmState,
    Recall,
    backends,
    column_usage,
    empty_regions,
    initial_state,
    recall,
    recall_from,
    state_shapes,
)
from hydra_jax.htm.lookahead import with_recall
from hydra_jax.htm.memory import TemporalMemory
from hydra_jax.htm.pooler import SpatialPooler
from hydra_jax.htm.readout import Mixture, Readout, TargetTerms
from hydra_jax.htm.retina import Retina, retina_for

__all__ = [
    "HtmConfig",
    "HtmState",
    "Mixture",
    "PoolerConfig",
    "Readout",
    "Recall",
    "Retina",
    "RetinaConfig",
    "SpatialPooler",
    "TargetTerms",
    "TemporalMemory",
    "backends",
    "column_usage",
    "empty_regions",
    "initial_state",
    "recall",
    "recall_from",
    "retina_for",
    "state_shapes",
    "with_recall",
]
