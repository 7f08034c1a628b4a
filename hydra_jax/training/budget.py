"""Turns a budget into a number of steps."""

import math
import time

import jax
import numpy as np

from hydra_jax.config import Config
from hydra_jax.training.hardware import parameter_count
from hydra_jax.training.step import compile_step, initial_state

TIMING_SECONDS = 2.0


def steps_for(config: Config, bos: int) -> int:
    """The steps that the budget pays for. Tokens are rounded up to whole steps."""
    if config.steps is not None:
        return config.steps
    if config.seconds is not None:
        return max(1, round(config.seconds / _seconds_per_step(config, bos)))
    tokens = config.tokens or config.tokens_per_parameter * parameter_count(config.model)
    return math.ceil(tokens / config.tokens_per_step)


def _seconds_per_step(config: Config, bos: int) -> float:
    """Times steps on a throw-away model. The first is left out, since it loads the kernels."""
    step, state = compile_step(config, bos), initial_state(config)
    tokens = np.random.default_rng(0).integers(config.model.vocab_size, size=(config.batch, config.length + 1))
    ends: list[float] = []
    while len(ends) < 3 or ends[-1] - ends[0] < TIMING_SECONDS:
        state, _ = jax.block_until_ready(step(state, tokens.astype(np.int32), np.float32(0)))
        ends.append(time.perf_counter())
    return float(np.median(np.diff(ends)))
