"""The definition of attention, with all scores at once and in the projection's dtype."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pallas_kernels.attention.rotary import BASE


def attention_reference(
    projection: Float[Array, "rows length 3*width"],
    starts: Bool[Array, "rows length"] | None = None,
    *,
    heads: int,
    window: int,
) -> Float[Array, "rows length width"]:
    """As `attention`. Give it float32 or float64."""
    rows, length, _ = projection.shape
    queries, keys, values = (part.reshape(rows, length, heads, -1) for part in jnp.split(projection, 3, axis=2))
    size, index = queries.shape[3], jnp.arange(length)
    # Only differences of angles reach a score, so they need not start again with each document.
    angles = jnp.outer(index, BASE ** -(jnp.arange(0, size, 2, dtype=projection.dtype) / size))[None, :, None]
    queries, keys = ((x[..., : size // 2] + 1j * x[..., size // 2 :]) * jnp.exp(1j * angles) for x in (queries, keys))
    scores = jnp.einsum("rthc,rshc->rhts", queries.conj(), keys, precision="highest").real * size**-0.5
    document = jnp.zeros((rows, length)) if starts is None else jnp.cumsum(starts, axis=1)
    age = (index[:, None] - index[None, :])[None]
    visible = (document[:, :, None] == document[:, None, :]) & (age >= 0) & (age < min(window, length))
    shares = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
    return jnp.einsum("rhts,rshc->rthc", shares, values, precision="highest").reshape(rows, length, -1)
