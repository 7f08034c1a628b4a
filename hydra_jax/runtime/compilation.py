"""How programs are compiled and cached."""

import contextlib
import gc
import hashlib
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from hydra_jax.base import cache
from hydra_jax.runtime import patches

# XLA picks GPU kernels by timing them, so two compilations can round differently. These leave the choice to cuBLAS.
REPEATABLE: dict[str, bool | int | float | str] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def enable_cache() -> None:
    """Keeps compiled programs under the user's cache folder, unless JAX already has a folder for them."""
    if jax.config.jax_compilation_cache_dir is None:
        compilation_cache.set_cache_dir(str(cache.folder("xla")))
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether it has a cache.
    patches.watch_cache_lookups(_looked_up)
    patches.strip_kernel_origins()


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


def _looked_up(key: str, missed: bool) -> None:
    if (folder := cache_folder()) is None:
        return
    entry = folder / f"{key}-cache"
    cache.note_use(entry)
    if missed:
        # If the entry is there, it is damaged, as by a kill while it was written. JAX would never replace it.
        with contextlib.suppress(OSError):
            entry.unlink()
            cache.note_use(entry, damaged=True)
