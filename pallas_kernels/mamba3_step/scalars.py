"""The arithmetic on one number per head, which both XLA and the Pallas kernel run."""

import jax
import jax.numpy as jnp
from jax import Array

from ..mamba3.operands import MIN_DECAY_RATE, Decay


def coefficients(raw_dt: Array, raw_a: Array, trap: Array, kind: Decay) -> tuple[Array, Array, Array, Array]:
    """dt, and the new state's weights on the old one, on the last token's outer product and on this token's."""
    dt = _softplus(raw_dt)
    rate = _softplus(raw_a) if kind == "softplus" else jnp.where(raw_a >= 0, 1 + raw_a, 1 / (1 + jnp.abs(raw_a)))
    decay = jnp.exp(-jnp.maximum(rate, MIN_DECAY_RATE) * dt)
    return dt, decay, decay * dt * jax.nn.sigmoid(-trap), dt * jax.nn.sigmoid(trap)


def _softplus(raw: Array) -> Array:
    """Mosaic has no log1p. Its series stands in where the rounding of `1 + small` would swamp a tiny dt."""
    small = jnp.exp(-jnp.abs(raw))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return jnp.maximum(raw, 0.0) + jnp.where(small < 1 / 32, series, jnp.log(1 + small))
