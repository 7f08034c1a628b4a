"""Every use of JAX's and Orbax's private parts. `tests/runtime/test_runtime_patches.py` fails when they change."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from jax._src import distributed
from jax.experimental.mosaic.gpu import core as mosaic
from jaxlib.mlir.passmanager import PassManager

MOSAIC_DUMP_NAME = "mosaic_gpu.dump_basename"


def coordinator_store() -> Any:
    """The key-value store that hosts share, which has no public name. It is None for a single host."""
    return distributed.global_state.client


@functools.cache
def strip_kernel_origins() -> None:
    """A Mosaic kernel is part of its program's cache key, so it must not say where it came from.

    JAX leaves in it the path of its source, and a name for dumps that counts the kernels this process has lowered.
    """
    if (serialize := getattr(mosaic, "_run_serde_pass", None)) is None:  # A run then works, but compiles more often.
        return

    @functools.wraps(serialize)
    def serialize_bare(module: Any, **options: Any) -> Any:
        if MOSAIC_DUMP_NAME in module.operation.attributes:
            del module.operation.attributes[MOSAIC_DUMP_NAME]
        PassManager.parse("builtin.module(strip-debuginfo)", module.context).run(module.operation)
        return serialize(module, **options)

    vars(mosaic)["_run_serde_pass"] = serialize_bare


@functools.cache
def watch_cache_lookups(listener: Callable[[str, bool], None]) -> None:
    """Tells `listener` each key that JAX looks up in its compile cache, and whether it missed.

    `jax.monitoring` only counts lookups, so this reads the keys from JAX's debug log, and shows no more of that log.
    """
    logger = logging.getLogger("jax._src.compiler")
    chosen_level = logger.level

    def watch(record: logging.LogRecord) -> bool:
        match str(record.msg).lower().partition(" for ")[0], record.args:
            case "persistent compilation cache hit" | "persistent compilation cache miss" as event, (_, str(key)):
                listener(key, event.endswith("miss"))
        return record.levelno >= (chosen_level or logging.getLogger("jax._src").getEffectiveLevel())

    logger.addFilter(watch)
    logger.setLevel(logging.DEBUG)


@functools.cache
def quiet_orbax_threads() -> None:
    """Each of Orbax's writing threads logs the traceback of an error that it also raises, and that we report."""
    logging.getLogger("absl").addFilter(lambda record: "_SignalingThread.run() raised" not in str(record.msg))
