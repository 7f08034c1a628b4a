"""One timed run on the product's trainer, which leaves nothing on disk but the caches."""

import dataclasses
import functools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from hydra_jax import Config, data
from hydra_jax.htm.branch import Codes
from hydra_jax.htm.switch import codes_of
from hydra_jax.model import Weights
from hydra_jax.training import start, synthetic, trainer
from hydra_jax.training.feed import feed
from hydra_jax.training.job import Job, open_job
from hydra_jax.training.step import compile_step

NEVER = 10**9


class Trained(NamedTuple):
    job: Job
    weights: Weights
    codes: Codes | None
    figures: dict[str, float]
    """The `tokens`, the steps' `seconds`, and `data_wait`: the share of those that the device waited for batches."""


class _Unsaved(trainer.Trainer):
    def _save(self) -> None:
        pass


def train(config: Config, rate_scale: float = 1.0) -> Trained:
    """Trains a whole schedule, with every learning rate times `rate_scale`. A run that diverges goes on to its end."""

    def step(state, batch, recalled, rate):
        return program(state, batch, recalled, np.float32(rate * rate_scale))

    # Other processes stretch a CPU run's wall time, but not its own CPU time.
    clock, lines = time.process_time if jax.default_backend() == "cpu" else time.perf_counter, []
    with (
        tempfile.TemporaryDirectory() as folder,
        open_job(dataclasses.replace(config, out=folder, log_every=NEVER, max_skips=NEVER), None, lines.append) as job,
        mock.patch.object(trainer, "lower_step", lambda *_: lambda: step),
        _Unsaved(job).started() as running,
    ):
        program = compiled_step(config, job.placement)
        _warm_up(job, program, running.state)
        for inputs in running.batches():
            if not running.done:
                began = clock()
            running.record(running.step(inputs))
        jax.block_until_ready((running.state, running.inputs.memory))
        figures = {"tokens": running.done * config.tokens_per_step, "seconds": clock() - began}
    figures["data_wait"] = lines[-1]["data_wait"]
    return Trained(job, running.state.weights, codes_of(running.inputs.memory), figures)


def compiled_step(config: Config, placement) -> jax.stages.Compiled:
    """Runs that differ only in seed, budget or `rate_scale` share a step, since even tracing it takes many seconds."""
    return _compile_once(dataclasses.replace(config, seed=0, steps=None), placement)


_compile_once = functools.cache(compile_step)


def _warm_up(job: Job, step, state) -> None:
    """Two steps on a copy of the state, across the end of a pooler's period, load all that the timed steps use."""
    run, placement, period = job.run, job.placement, job.run.config.htm.period
    memory = start.new_memory(run, placement), placement.put(run.retina and run.retina.fingerprints)
    state = jax.device_put(state, may_alias=False)
    for inputs in feed(synthetic.batches(run.config, placement), run.config, *memory, range(period, period + 2)):
        state, _ = jax.block_until_ready(step(state, inputs.batch, inputs.recalled, np.float32(0)))


def count_tokens(corpus: data.Corpus, vocab_size: int, most_bytes: int) -> int:
    """The tokens of one pass over the training text, or over `most_bytes` of it."""
    tokenizer, documents, parts = data.make_tokenizer(corpus, vocab_size), corpus.sample(most_bytes), 256
    with ThreadPoolExecutor() as pool:
        return sum(pool.map(lambda part: len(tokenizer.encode_documents(documents[part::parts])), range(parts)))


def for_tokens(config: Config, tokens: float, seed: int) -> Config:
    """`config` with as many whole steps as fit in `tokens`, and at least one."""
    return dataclasses.replace(config, steps=max(1, int(tokens / config.tokens_per_step)), seed=seed)
