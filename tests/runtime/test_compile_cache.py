"""A restart finds the programs of the start before it, and imports nothing slow that it does not need."""

import gc
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from micro_run import micro_config

import hydra_jax
from hydra_jax.base import cache
from hydra_jax.runtime import compilation
from hydra_jax.training import loop, start
from pallas_kernels import backends
from pallas_kernels.inhibition import pallas

TRITON_PROGRAM = """
import sys
from pallas_kernels import triton_launch

library = triton_launch._jax_triton().triton_lib
from triton.backends.compiler import BaseBackend
library._triton.native_specialize_impl(BaseBackend, 1, False, True, True)
assert "torch" not in sys.modules
import torch
"""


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


def test_triton_leaves_an_installed_torch_alone(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "torch.py").write_text("class Tensor: ...")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    subprocess.run([sys.executable, "-c", TRITON_PROGRAM], env=os.environ | {"PYTHONPATH": path}, check=True)


def test_the_recall_is_prepared_while_the_step_compiles_and_a_failure_ends_the_run(micro_corpus, tmp_path, monkeypatch):
    prepared = threading.Event()

    def compile_step():
        assert prepared.wait(60), "the recall waited for the step"
        raise MemoryError

    monkeypatch.setattr(loop, "lower_step", lambda *_: compile_step)
    monkeypatch.setattr(loop, "feed", lambda *_, **__: prepared.set() or [])
    with pytest.raises(MemoryError):
        hydra_jax.train(micro_config(micro_corpus, tmp_path / "run"))


@pytest.mark.parametrize(
    ("platform", "caches", "expected", "is_noted"),
    [
        ("cpu", [["a"]], True, False),
        ("cpu", [["a"], ["a"]], False, False),
        ("gpu", [["a", "b"], ["b", "a"]], True, False),
        ("gpu", [[], []], True, False),
        ("gpu", [["a"], []], False, True),
        ("gpu", [["a"], ["a, whole"]], False, True),
        ("gpu", [["a"], ["a"], ["b"]], False, True),
    ],
)
def test_hosts_use_the_cache_only_if_all_would_find_the_same(
    tmp_path, monkeypatch, platform, caches, expected, is_noted
):
    digests, notes = [], []
    for host, keys in enumerate(caches):
        (folder := tmp_path / str(host)).mkdir()
        for key in keys:
            (folder / f"{key[0]}-cache").write_text(key)
        monkeypatch.setattr(compilation, "cache_folder", lambda folder=folder: folder)
        digests.append(compilation.cache_digest())
    monkeypatch.setattr(start, "default_device", lambda: SimpleNamespace(platform=platform))
    hosts = SimpleNamespace(count=len(caches), exchange=lambda own: [*digests[:-1], own])
    assert start.may_use_compile_cache(hosts, SimpleNamespace(note=notes.append)) == expected
    assert bool(notes) == is_noted


def test_the_cache_is_consulted_again_after_a_block_without_it():
    def asks_the_cache():
        with cache.recording() as uses:
            jax.jit(lambda x: x + 1)(1.0)
        return bool(uses)

    compilation.enable_cache()
    with compilation.without_cache():
        assert not asks_the_cache()
    assert asks_the_cache()


@pytest.mark.parametrize("before", [gc.enable, gc.disable])
def test_a_failed_trace_leaves_the_collector_as_it_was(before):
    before()
    try:
        with pytest.raises(ZeroDivisionError), compilation.without_collecting():
            assert not gc.isenabled()
            raise ZeroDivisionError
        assert gc.isenabled() == (before is gc.enable)
    finally:
        gc.enable()
