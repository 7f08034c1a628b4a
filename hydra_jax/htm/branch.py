"""The HTM as a model uses it: tokens in, votes out, and a pooler that learns once a period."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32, Integer, UInt8

from hydra_jax.config import HtmConfig
from hydra_jax.htm.pooler import Sdrs, SpatialPooler
from pallas_kernels import inhibition, temporal_memory
from pallas_kernels.backends import Backend, Choice
from pallas_kernels.temporal_memory import Regions

type Codes = UInt8[Array, "vocab groups"]
"""A frozen pooler: each token's active column in each group. It is all that evaluation and generation need."""


class HtmState(NamedTuple):
    """All that training changes in the branch, and so all that a checkpoint holds of it."""

    pooler: SpatialPooler
    codes: Codes
    counts: Int32[Array, " vocab"]
    """How often each token has been seen since the pooler last learned."""


class Recall(NamedTuple):
    """What the memory offers for predicting the token after each position. It depends on no later token."""

    successors: Int32[Array, "*tokens votes"]
    """Tokens that followed this one earlier in its document, or -1."""
    levels: UInt8[Array, "*tokens votes"]
    """0 for no vote, else 1 plus the context that matched before this token, in 32nds of a token."""
    anomaly: Float[Array, "*tokens"]
    """The fraction of this token's columns that the memory did not predict."""


def backends(config: HtmConfig, backend: Backend = "auto") -> dict[str, Choice]:
    """The backend of each of the branch's ops, and why. It raises if a named backend cannot run."""
    return {
        "inhibition": inhibition.choose_backend(width=config.pooler.columns, backend=backend),
        "temporal memory": recall_backend(config, backend),
    }


def recall_backend(config: HtmConfig, backend: Backend = "auto") -> Choice:
    """The backend of the temporal memory, the branch's only op once the pooler is frozen."""
    shape = {"groups": config.pooler.groups, "cells": config.cells}
    return temporal_memory.choose_backend(**shape, backend=memory_backend(backend))


@functools.partial(jax.jit, static_argnames=("config", "backend"))
def initial_state(config: HtmConfig, fingerprints: Sdrs, seed: int = 0, *, backend: Backend = "auto") -> HtmState:
    """An untrained pooler over `Retina.fingerprints`, and its codes."""
    return _freeze(SpatialPooler.create(config.pooler, inputs=config.retina.cells, seed=seed), fingerprints, backend)


def state_shapes(config: HtmConfig, vocab_size: int) -> HtmState:
    """The state's shapes and dtypes, with nothing allocated: the target for restoring a checkpoint."""
    fingerprints = jax.ShapeDtypeStruct((vocab_size, config.retina.bits), jnp.uint16)
    shapes: HtmState = jax.eval_shape(functools.partial(initial_state, config, backend="xla"), fingerprints)
    return shapes


@functools.partial(jax.jit, static_argnames="backend")
def learn(state: HtmState, fingerprints: Sdrs, *, backend: Backend = "auto") -> HtmState:
    """Ends a period. The pooler learns once from each distinct token seen, so common ones do not dominate."""
    return _freeze(state.pooler.learn(fingerprints, state.codes[..., None], state.counts > 0), fingerprints, backend)


def empty_regions(config: HtmConfig, rows: int) -> Regions:
    """The memory before any token, for `recall_from`."""
    pooler = config.pooler
    return temporal_memory.empty_regions(
        rows, groups=pooler.groups, columns=pooler.columns, cells=config.cells, voters=config.voters
    )


@functools.partial(jax.jit, static_argnames=("config", "backend"))
def recall(
    config: HtmConfig,
    codes: Codes,
    tokens: Integer[Array, "rows length"],
    starts: Bool[Array, "rows length"] | None = None,
    *,
    backend: Backend = "auto",
) -> Recall:
    """Runs any number of rows, each through a memory that is empty at its first token and wherever `starts` is true."""
    rows = len(tokens)
    launches = max(1, -(-rows // config.regions))
    size = -(-rows // launches)

    def split(array: Array) -> Array:
        return jnp.pad(array, ((0, launches * size - rows), (0, 0))).reshape(launches, size, array.shape[1])

    def launch(part: tuple[Array, Array]) -> Recall:
        return recall_from(config, codes, empty_regions(config, size), *part, backend=backend)[0]

    parts = lax.map(launch, (split(tokens), split(jnp.zeros(tokens.shape, bool) if starts is None else starts)))
    return Recall._make(part.reshape(launches * size, *part.shape[2:])[:rows] for part in parts)


@jax.named_scope("htm")
def recall_from(
    config: HtmConfig,
    codes: Codes,
    regions: Regions,
    tokens: Integer[Array, "rows length"],
    starts: Bool[Array, "rows length"] | None = None,
    *,
    backend: Backend = "auto",
) -> tuple[Recall, Regions]:
    """`recall` with the memory carried from call to call, for decoding. A negative token is padding, and is skipped."""
    starts = jnp.zeros(tokens.shape, bool) if starts is None else starts
    columns = jnp.take(codes, tokens, axis=0, mode="clip")
    regions, activity = temporal_memory.temporal_memory(
        regions, columns, tokens, starts, config.rule, backend=memory_backend(backend)
    )
    return Recall(activity.successors, activity.levels, activity.anomaly), regions


@functools.partial(jax.jit, static_argnames="config")
def column_usage(config: HtmConfig, codes: Codes) -> Float[Array, ""]:
    """How evenly the vocabulary spreads over the columns: their perplexity as a fraction of their number."""
    columns = config.pooler.columns
    usage = jax.vmap(lambda group: jnp.bincount(group.astype(jnp.int32), length=columns), 1)(codes) / len(codes)
    return jnp.exp(jax.scipy.special.entr(usage).sum(1)).mean() / columns


def _freeze(pooler: SpatialPooler, fingerprints: Sdrs, backend: Backend) -> HtmState:
    codes = pooler(fingerprints, backend=backend)[..., 0].astype(jnp.uint8)
    return HtmState(pooler, codes, jnp.zeros(len(fingerprints), jnp.int32))


def memory_backend(backend: Backend) -> Backend:
    """A run's backend applies to each op that has it, and neither temporal memory has a Pallas kernel."""
    return "auto" if backend == "pallas" else backend
