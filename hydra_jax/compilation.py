"""How programs are compiled and cached."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

# XLA picks GPU kernels by timing them, so two compilations can round differently. These leave the choice to cuBLAS.
REPEATABLE: dict[str, bool | int | float | str] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def enable_cache() -> None:
    """Keeps compiled programs under the user's cache folder, unless JAX already has a folder for them."""
    if jax.config.jax_compilation_cache_dir is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        compilation_cache.set_cache_dir(str(home / "hydra-jax" / "xla"))
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether it has a cache.
