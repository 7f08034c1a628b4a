"""The error for things that a user can put right. It is defined in `data`, which imports nothing else of ours."""

from hydra_jax.data.errors import HydraError as HydraError
from hydra_jax.data.errors import check_format as check_format
