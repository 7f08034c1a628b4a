"""Converts between the public four-part state and the single matrix that the backends carry.

Outputs depend on differences of angles alone. So a backend takes and returns the matrix turned to where the running
angle is zero, and never sees the angle, the last key or the last x.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..common.reshaping import reshape
from .operands import ScanLayout, ScanState, Ssm, Starts
from .terms import KEY, Terms, head_vectors, rotate, wrap


def enter(
    state: ScanState, weight: Float[Array, "rows heads"], mimo_x: Float[Array, "heads rank head_size"] | None
) -> Ssm:
    """Adds the last token's second trapezoid term, whose `weight` comes from the token after it."""
    ssm, angle, key, x = (part.astype(jnp.float32) for part in state)
    x = weight[..., None] * x
    if mimo_x is None:
        ssm += x[..., :, None] * key[..., None, :]
    else:
        ssm += jnp.sum((x[:, :, None] * mimo_x[None].astype(jnp.float32))[..., :, None] * key[..., None, :], axis=2)
    return rotate(ssm, -angle[..., None, :] / math.tau)


def leave(
    ssm: Ssm,
    last_token: Float[Array, "rows width"],
    terms: Terms,
    starts: Starts,
    initial_state: ScanState | None,
    layout: ScanLayout,
) -> ScanState:
    """The state after the last token."""
    positions = jnp.arange(starts.shape[1])[None]
    in_last = positions >= jnp.max(jnp.where(starts, positions, 0), axis=1, keepdims=True)
    turns = _total(jnp.where(in_last[..., None], terms.dt, 0)[..., None] * terms.speed[:, :, None])
    if initial_state is not None:
        turns += jnp.where(starts.any(axis=1)[:, None, None], 0, initial_state.angle.astype(jnp.float32) / math.tau)
    turns %= 1
    shared = terms.vectors[:, -1, KEY].reshape(len(ssm), layout.rank, layout.groups, -1)
    key = rotate(head_vectors(shared, terms.biases[:, KEY]), turns[..., None, :])
    return ScanState(
        ssm=rotate(ssm, turns[..., None, :]),
        angle=turns * math.tau,
        key=key if layout.rank > 1 else key[:, :, 0],
        x=reshape(last_token[:, layout.columns["x"]].astype(jnp.float32), *ssm.shape[:3]),
    )


def _total(steps: Float[Array, "rows length heads angles"]) -> Float[Array, "rows heads angles"]:
    """Sums turns modulo 1. Whole multiples of 1/1024 are summed as integers, so that long rows lose no precision."""
    steps = wrap(steps)
    coarse = jnp.round(steps * 1024).astype(jnp.int32)
    whole = jnp.sum(coarse, axis=1, dtype=jnp.int32) % 1024
    return whole.astype(jnp.float32) / 1024 + jnp.sum(steps - coarse.astype(jnp.float32) / 1024, axis=1)
