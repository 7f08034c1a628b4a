"""The hierarchical temporal memory: an SDR retina, a spatial pooler, a temporal memory, and their readout.

Each part works alone (`Retina`, `SpatialPooler`, `TemporalMemory`). docs/htm.md shows how a model joins them.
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
