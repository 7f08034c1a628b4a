"""HYDRA: Mamba-3 language models in JAX. `train` makes one, and `load` opens it."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

from hydra_jax.config import Backend, Config, ModelConfig, OptimizerConfig, Precision, preset
from hydra_jax.errors import HydraError
from hydra_jax.htm_config import HtmConfig

if TYPE_CHECKING:
    from hydra_jax.inference.trained_model import TrainedModel
    from hydra_jax.training.metrics import Summary

__all__ = ["Config", "HtmConfig", "HydraError", "ModelConfig", "OptimizerConfig", "load", "preset", "train"]

# JAX takes seconds to import, so it waits for the first call: `--help` and a mistyped flag answer at once.


def train(config: Config) -> "Summary":
    """Trains a model, or resumes the run in `config.out`, showing progress on stderr."""
    began = time.perf_counter()
    from hydra_jax.training import loop

    return loop.train(config, began)


def load(path: str | Path, dtype: Precision = "float32", *, backend: Backend = "auto") -> "TrainedModel":
    """Opens the newest weights of the run in the folder `path`, to compute in `dtype`."""
    from hydra_jax.inference import loading

    return loading.load(Path(path), dtype, backend)
