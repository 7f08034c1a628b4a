"""Reading ahead, and the time that the device waits for data."""

import threading
import types

import jax.numpy as jnp
import pytest
from micro_run import micro_config, read_metrics

from hydra_jax import htm
from hydra_jax.data import dataset, make_tokenizer, open_corpus
from hydra_jax.data.batches import read_ahead
from hydra_jax.reporting import monitor
from hydra_jax.reporting.display import Display
from hydra_jax.reporting.metrics import figures
from hydra_jax.runtime import hardware
from hydra_jax.storage.checkpoint_folder import Status
from hydra_jax.storage.metrics_file import MetricsFile
from hydra_jax.storage.run_folder import Record
from hydra_jax.training import synthetic
from hydra_jax.training.feed import Wait, feed

CONFIG = micro_config("", "", log_every=1)


def test_a_spans_reading_is_charged_to_its_first_step():
    batch, fingerprints = synthetic.batch(CONFIG), synthetic.fingerprints(CONFIG)
    batches = ((batch, {}, 2.0**index) for index in range(99))
    memory = htm.initial_state(CONFIG.htm, fingerprints)
    inputs = feed(batches, CONFIG, memory, fingerprints, steps=range(1, 6))
    assert [fed.wait.seconds for fed in inputs] == [1 + 2 + 4, 0, 0, 8 + 16, 0]
    assert next(batches)[2] == 32  # Nothing was read past the last step.


def test_a_whole_span_is_ready_before_it_is_asked_for(micro_corpus):
    corpus, ready = open_corpus(micro_config(micro_corpus, "")), threading.Semaphore(0)
    tokenizer = make_tokenizer(corpus, 288)
    with read_ahead(dataset(corpus, tokenizer, rows=4, length=32, steps=1), None, lambda _: ready.release(), burst=16):
        assert all(ready.acquire(timeout=60) for _ in range(16))


def test_only_reading_that_outlasts_the_running_step_counts(tmp_path, monkeypatch):
    now, one = 0.0, jnp.ones(()).block_until_ready()
    monkeypatch.setattr(monitor, "time", types.SimpleNamespace(perf_counter=lambda: now))
    monkeypatch.setattr(hardware, "peak_flops", lambda device: 1e12)
    file = MetricsFile(tmp_path / "metrics.jsonl", 0)
    watcher = monitor.Monitor(Record(CONFIG, 4, {}, None), file, Display(), 0.0, Status())
    # Each step takes 1 s. Reading is hidden, then ends 3 s after the step before, then is not what held things up.
    ends_and_waits = [(1, Wait()), (2, Wait(0.9, 0.95)), (6, Wait(3.9, 5)), (8, Wait(0.5, 7))]
    for step, (end, wait) in enumerate(ends_and_waits, 1):
        now = end
        watcher.add(monitor.Launched(step, {"loss": one, "grad_norm": one}, 1.0, *wait))
        watcher.wait()
    assert [line["data_wait"] for line in read_metrics(tmp_path)] == [0, 0, 3 / 4, 0.5 / 2]
    summary = figures(tmp_path / "metrics.jsonl")
    assert summary["data_wait"] == pytest.approx(3.5 / 8)
    assert summary["tokens_per_s"] == pytest.approx(3 * CONFIG.tokens_per_step / 7)
