"""Turns a budget into a number of steps."""

import contextlib
import itertools
import math
import time

import jax
import numpy as np

from hydra_jax import compilation, htm
from hydra_jax.config import Config
from hydra_jax.config_checks import check
from hydra_jax.config_limits import MAX_STEPS
from hydra_jax.data import TokenBatch
from hydra_jax.mesh.devices import in_thread
from hydra_jax.mesh.hosts import Hosts
from hydra_jax.mesh.sharding import Placement
from hydra_jax.model.size import parameter_count
from hydra_jax.training import capacity, synthetic
from hydra_jax.training.feed import feed
from hydra_jax.training.step import initial_state, lower_step

TIMING_SECONDS = 2.0
MAX_TIMED_PERIOD = 256


def steps_for(config: Config, bos: int, placement: Placement, hosts: Hosts) -> int:
    """The steps that the budget pays for. Every host must call it, and the first one's clock counts."""
    capacity.check_fits(config, placement)
    if config.seconds is None:
        return counted_steps(config)
    # The run asks for these programs again, and then no host may find one that another does not.
    with compilation.without_cache() if hosts.count > 1 else contextlib.nullcontext():
        seconds = _seconds_per_step(config, bos, placement, hosts)
    return min(max(1, round(config.seconds / float(hosts.exchange(seconds)[0]))), MAX_STEPS)


def counted_steps(config: Config) -> int:
    """The steps of a budget that is not in seconds. Tokens are rounded up to whole steps."""
    if config.steps is not None:
        return config.steps
    if config.tokens is not None:
        return -(-config.tokens // config.tokens_per_step)
    parameters = parameter_count(config.model, config.branch)
    most = MAX_STEPS * config.tokens_per_step / parameters
    expected = f"at most {most:.3g} for this model and batch, which is {MAX_STEPS:,} steps"
    check(config, "", "tokens_per_parameter", config.tokens_per_parameter <= most, expected)
    return max(1, math.ceil(config.tokens_per_parameter * parameters / config.tokens_per_step))


def _seconds_per_step(config: Config, bos: int, placement: Placement, hosts: Hosts) -> float:
    """Times steps on a throw-away model. The first is left out, since it loads the kernels."""
    step = in_thread("compile", lower_step(config, bos, placement)).result()
    state, batch = initial_state(config, placement), synthetic.batch(config, bos, placement)
    recalled, branch_seconds = (None, 0.0) if config.no_htm else _time_branch(config, batch, bos, placement)
    ends: list[float] = []
    while len(ends) < 3 or hosts.from_first(lambda: ends[-1] - ends[0] < TIMING_SECONDS):
        state, _ = jax.block_until_ready(step(state, batch, recalled, np.float32(0)))
        ends.append(time.perf_counter())
    return float(np.median(np.diff(ends))) + branch_seconds


def _time_branch(config: Config, batch: TokenBatch, bos: int, placement: Placement) -> tuple[htm.Recall | None, float]:
    """The batch's recall, and the seconds per step that recalling and the pooler's learning take over a period."""
    fingerprints, period = synthetic.fingerprints(config), config.htm.period
    memory = htm.initial_state(config.htm, fingerprints, backend=config.kernel_backend)
    memory, fingerprints = placement.put((memory, fingerprints))
    for count in (1, min(period, MAX_TIMED_PERIOD)):  # The first round compiles.
        began, steps = time.perf_counter(), range(period - count + 1, period + 1)
        for fed in feed(itertools.repeat((batch, {}, 0.0)), config, memory, fingerprints, steps=steps, bos=bos):
            jax.block_until_ready((fed.recalled, fed.memory))
    return fed.recalled, (time.perf_counter() - began) / count
