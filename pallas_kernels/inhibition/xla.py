"""Inhibition in plain JAX."""

import jax
import jax.numpy as jnp
from jax import lax


def top_k(scores: jax.Array, k: int) -> jax.Array:
    """The indices of each row's `k` best scores."""
    if k == 1:  # `lax.top_k` sorts integers, where one reduction is enough.
        return jnp.argmax(scores, axis=1, keepdims=True).astype(jnp.int32)
    return lax.top_k(scores, k)[1]
