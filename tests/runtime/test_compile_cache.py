"""A restart finds the programs of the start before it."""

import gc
import threading
from types import SimpleNamespace

import jax
import pytest
from micro_run import micro_config

import hydra_jax
from hydra_jax.base import cache
from hydra_jax.runtime import compilation
from hydra_jax.training import feed, job, trainer


def test_the_recall_is_prepared_while_the_step_compiles_and_a_failure_ends_the_run(micro_corpus, tmp_path, monkeypatch):
    prepared = threading.Event()

    def compile_step():
        assert prepared.wait(60), "the recall waited for the step"
        raise MemoryError

    monkeypatch.setattr(trainer, "lower_step", lambda *_: compile_step)
    monkeypatch.setattr(feed, "warm_up", lambda *_: prepared.set())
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
    monkeypatch.setattr(job, "default_device", lambda: SimpleNamespace(platform=platform))
    hosts = SimpleNamespace(count=len(caches), exchange=lambda own: [*digests[:-1], own])
    assert job._may_use_compile_cache(hosts, SimpleNamespace(note=notes.append)) == expected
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
