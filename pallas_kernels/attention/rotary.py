"""Rotary positions, which turn channel i of a query or key with channel i + size / 2."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

type Heads = Float[Array, "rows length heads size"]

BASE = 10_000.0


def rates(size: int) -> Float[np.ndarray, " pairs"]:
    """Each pair's radians per token."""
    pairs = size // 2
    return (BASE ** -(np.arange(pairs) / pairs)).astype(np.float32)


@jax.checkpoint
def rotate(x: Heads, positions: Int[Array, "rows length"]) -> Heads:
    """Turns each token by its position, in float32."""
    angles = positions[..., None, None].astype(jnp.float32) * rates(x.shape[-1])[None, None, None]
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return turn(first, second, jnp.cos(angles), jnp.sin(angles)).astype(x.dtype)


def turn(first: Array, second: Array, cos: Array, sin: Array) -> Array:
    """A vector's two halves, turned and joined."""
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=first.ndim - 1)
