"""How programs are compiled and cached."""

import contextlib
import functools
import gc
import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.mosaic.gpu import core as mosaic
from jaxlib.mlir.passmanager import PassManager

from hydra_jax.base import cache

# XLA picks GPU kernels by timing them, so two compilations can round differently. These leave the choice to cuBLAS.
REPEATABLE: dict[str, bool | int | float | str] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
MOSAIC_DUMP_NAME = "mosaic_gpu.dump_basename"


def enable_cache() -> None:
    """Keeps compiled programs under the user's cache folder, unless JAX already has a folder for them."""
    if jax.config.jax_compilation_cache_dir is None:
        compilation_cache.set_cache_dir(str(cache.folder("xla")))
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether it has a cache.
    _watch_lookups()
    _forget_kernel_origins()


def cache_folder() -> Path | None:
    """Where JAX keeps compiled programs, or None if it keeps none, or keeps them in a bucket."""
    place = str(jax.config.jax_compilation_cache_dir or "")
    return Path(place) if place and "://" not in place and jax.config.jax_enable_compilation_cache else None


def cache_digest() -> str:
    """The same on hosts whose caches hold the same programs."""
    if (folder := cache_folder()) is None:  # There is none, or it is a bucket.
        return str(jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir)
    sizes = {}  # A kill can leave an entry cut short.
    for entry in folder.glob("*-cache"):
        with contextlib.suppress(OSError):
            sizes[entry.name] = entry.stat().st_size
    return hashlib.sha256(repr(sorted(sizes.items())).encode()).hexdigest()


@contextlib.contextmanager
def without_cache() -> Iterator[None]:
    """No thread reads or writes the cache in the block."""
    was_enabled = jax.config.jax_enable_compilation_cache
    try:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Pauses Python's cycle collector, which would search a large trace again and again while it grows."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _forget_kernel_origins() -> None:
    """A Mosaic kernel is part of its program's key, so it must not say where it came from.

    JAX leaves in it the path of its source, and a name for dumps that counts the kernels this process has lowered.
    """
    serialize = getattr(mosaic, "_run_serde_pass", None)  # It is private, and a run works without it.
    if serialize is None:
        return

    def serialize_bare(module: Any, **options: Any) -> Any:
        if MOSAIC_DUMP_NAME in module.operation.attributes:
            del module.operation.attributes[MOSAIC_DUMP_NAME]
        PassManager.parse("builtin.module(strip-debuginfo)", module.context).run(module.operation)
        return serialize(module, **options)

    vars(mosaic)["_run_serde_pass"] = serialize_bare


@functools.cache
def _watch_lookups() -> None:
    """JAX tells only its debug log which entries it looks up. This reads that log, and shows no more of it."""
    logger = logging.getLogger("jax._src.compiler")
    chosen_level = logger.level

    def watch(record: logging.LogRecord) -> bool:
        match str(record.msg).lower().partition(" for ")[0], record.args:
            case "persistent compilation cache hit", (_, str(key)):
                _looked_up(key, missed=False)
            case "persistent compilation cache miss", (_, str(key)):
                _looked_up(key, missed=True)
        return record.levelno >= (chosen_level or logging.getLogger("jax._src").getEffectiveLevel())

    logger.addFilter(watch)
    logger.setLevel(logging.DEBUG)


def _looked_up(key: str, *, missed: bool) -> None:
    if (folder := cache_folder()) is None:
        return
    entry = folder / f"{key}-cache"
    cache.note_use(entry)
    if missed:
        # If the entry is there, it is damaged, as by a kill while it was written. JAX would never replace it.
        with contextlib.suppress(OSError):
            entry.unlink()
            cache.note_use(entry, damaged=True)
