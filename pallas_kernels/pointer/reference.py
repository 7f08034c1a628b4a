"""The definition of the pointer, with every score in memory."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

EMPTY = -1e30  # The logsumexp of no scores. It is finite, so that differences of two are not NaN.


def pointer_reference(
    queries: Float[Array, "rows length size"],
    keys: Float[Array, "rows length size"],
    slope: Float[Array, ""] | float,
    labels: Int[Array, "rows length"],
    targets: Int[Array, "rows length"],
    starts: Bool[Array, "rows length"] | None = None,
    *,
    window: int,
) -> tuple[Float[Array, "rows length"], Float[Array, "rows length"]]:
    """Returns what `pointer` does, in float32, or in float64 for float64 queries."""
    dtype, position = jnp.promote_types(queries.dtype, jnp.float32), jnp.arange(queries.shape[1])
    distance = (position[:, None] - position[None, :])[None]
    document = jnp.zeros(labels.shape, int) if starts is None else jnp.cumsum(starts, axis=1)
    visible = (distance > 0) & (distance <= min(window, len(position))) & (document[:, :, None] == document[:, None, :])
    scores = jnp.einsum("rtc,rsc->rts", queries.astype(dtype), keys.astype(dtype), precision="highest")
    scores += slope * jnp.log(jnp.maximum(distance, 1).astype(dtype))

    def logsumexp(counted: Array) -> Array:
        return jnp.where(counted.any(axis=2), jax.nn.logsumexp(jnp.where(counted, scores, EMPTY), axis=2), EMPTY)

    return logsumexp(visible), logsumexp(visible & (targets[:, :, None] == labels[:, None, :]))
