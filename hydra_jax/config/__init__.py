"""Settings and presets. They load without JAX, so that the command line answers at once."""

from hydra_jax.config.htm import HtmConfig as HtmConfig
from hydra_jax.config.memory import MemoryConfig as MemoryConfig
from hydra_jax.config.model import ModelConfig as ModelConfig
from hydra_jax.config.optimizer import OptimizerConfig as OptimizerConfig
from hydra_jax.config.settings import Backend as Backend
from hydra_jax.config.settings import Config as Config
from hydra_jax.config.settings import ExportFormat as ExportFormat
from hydra_jax.config.settings import KernelBackend as KernelBackend
from hydra_jax.config.settings import Matmul as Matmul
from hydra_jax.config.settings import Precision as Precision
from hydra_jax.config.settings import Preset as Preset
from hydra_jax.config.settings import Remat as Remat
from hydra_jax.config.settings import differences as differences
from hydra_jax.config.settings import from_dict as from_dict
from hydra_jax.config.settings import preset as preset
from hydra_jax.config.settings import without_cudnn as without_cudnn
