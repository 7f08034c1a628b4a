"""Refuses a run that cannot fit its devices, before it takes the memory or compiles."""

import os

import jax

from hydra_jax.base.errors import HydraError
from hydra_jax.config import Config
from hydra_jax.htm.switch import htm_of
from hydra_jax.model.size import parameter_count, table_parameters
from hydra_jax.runtime.sharding import Placement
from hydra_jax.training import lesson
from pallas_kernels.backends import default_device

GIB = 2**30


def check_fits(config: Config, placement: Placement) -> None:
    """Counts only what any run must hold, so it refuses none that could finish. A dry run gives a closer estimate."""
    model, tokens = config.model, config.tokens_per_step // placement.devices
    item = 4 if config.dtype == "float32" else 2
    in_pass = tokens // config.passes_on(placement.devices)
    per_token = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(htm_of(config).recall_shapes(1, 1)))
    needs = {
        # In float32, with at least one moment of the optimizer.
        "The model": (8 * parameter_count(config) // placement.shape[1], "the --model sizes"),
        "The phrase memory": (8 * table_parameters(config) // placement.shape[1], "--memory.table-rows"),
        "The long-term memory": (lesson.stream_bytes(config), "--memory.capacity"),
        "A batch": (tokens * (4 + per_token), "--batch or --length"),
        "A pass": (in_pass * model.layers * model.width * item, "--micro-batch or --length"),
        "The loss": (min(in_pass, config.loss_chunk // 2) * model.vocab_size * item, "--loss-chunk"),
        "Attention's cache": (2 * model.mixers.count("A") * model.window * model.width * item, "--model.window"),
    }
    stats = default_device().memory_stats() or {}  # A GPU's `cuda_async` allocator can report a limit of zero.
    memory = stats.get("bytes_limit") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for part, (size, flags) in needs.items():
        if size > memory:
            raise HydraError(
                f"{part} needs at least {size / GIB:,.1f} GiB on each device, which has {memory / GIB:,.1f}. "
                f"Lower {flags}."
            )
