"""Settings and presets. They load without JAX, so that the command line answers at once."""

from hydra_jax.config.htm import HtmConfig
from hydra_jax.config.model import ModelConfig
from hydra_jax.config.settings import (
    Backend,
    Config,
    ExportFormat,
    KernelBackend,
    OptimizerConfig,
    Precision,
    Preset,
    Remat,
    differences,
    from_dict,
    preset,
    without_cudnn,
)

__all__ = [
    "Backend",
    "Config",
    "ExportFormat",
    "HtmConfig",
    "KernelBackend",
    "ModelConfig",
    "OptimizerConfig",
    "Precision",
    "Preset",
    "Remat",
    "differences",
    "from_dict",
    "preset",
    "without_cudnn",
]
