"""Each patch of a library's private parts still works, and is still needed."""

import logging

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.mosaic.gpu import core as mosaic
from jaxlib import _jax
from orbax.checkpoint._src.futures import future

from hydra_jax.base import cache
from hydra_jax.runtime import compilation, patches
from pallas_kernels import backends
from pallas_kernels.inhibition import pallas


def lowered_for_cuda():
    """What the cache's key is made from: the text leaves out the program's own locations, but not its kernels'."""
    with backends.assuming("H200", (9, 0)):
        traced = jax.jit(lambda scores: pallas.top_k(scores, 2)).trace(jnp.zeros((64, 64), jnp.int32))
        return traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_mosaic_kernel_does_not_depend_on_earlier_kernels_or_on_the_checkouts_path():
    compilation.enable_cache()
    first, second = lowered_for_cuda(), lowered_for_cuda()
    assert "custom_call @mosaic_gpu" in first
    assert first == second
    assert "pallas_kernels" not in first


def test_jax_alone_still_leaves_the_path_in_a_mosaic_kernel(monkeypatch):
    patches.strip_kernel_origins()
    monkeypatch.setattr(mosaic, "_run_serde_pass", mosaic._run_serde_pass.__wrapped__)
    assert "pallas_kernels" in lowered_for_cuda()


def test_jaxs_log_names_the_file_of_each_miss_and_hit():
    compilation.enable_cache()
    before = jax.config.jax_persistent_cache_min_compile_time_secs
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()
    try:
        with cache.recording() as missed:
            jax.jit(lambda x: x * 7919)(1.0)
        with cache.recording() as hit:
            jax.jit(lambda x: x * 7919)(1.0)
    finally:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", before)
    (entry,) = missed
    assert entry.is_file() and hit == {entry: False}


def test_the_coordinators_store_has_what_hosts_use_and_no_public_name():
    assert patches.coordinator_store() is None
    for method in ("key_value_set", "key_value_delete", "key_value_dir_get", "blocking_key_value_get"):
        assert hasattr(_jax.DistributedRuntimeClient, method)
    assert not [name for name in dir(jax.distributed) if "key_value" in name or "client" in name.lower()]


def test_orbaxs_threads_still_log_the_error_that_they_raise_and_that_is_dropped(caplog, monkeypatch):
    def logged():
        caplog.clear()
        thread = future._SignalingThread(target=lambda: 1 / 0, send_signals=[], receive_signals=[])
        thread.start()
        with pytest.raises(ZeroDivisionError):
            thread.join()
        return [record for record in caplog.records if record.levelno >= logging.ERROR]

    patches.quiet_orbax_threads()
    assert not logged()
    monkeypatch.setattr(logging.getLogger("absl"), "filters", [])
    assert logged()
