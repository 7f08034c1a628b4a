"""Attention in plain JAX, a block of queries at a time. It skips keys outside the window, but not other documents."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.attention.rotary import Heads, rotate
from pallas_kernels.common.reshaping import reshape
from pallas_kernels.matmul.plain import precision

BLOCK = 256


def mix(
    projection: Float[Array, "rows length 3*width"], positions: Int[Array, "rows length"], heads: int, window: int
) -> Float[Array, "rows length width"]:
    """`attention`, given each token's position in its document."""
    queries, keys, values = (reshape(part, *positions.shape, heads, -1) for part in jnp.split(projection, 3, axis=2))
    reach = jnp.minimum(positions, window - 1)
    mixed = attend(rotate(queries, positions), rotate(keys, positions), values, reach, window)
    return reshape(mixed, *positions.shape, -1)


def attend(queries: Heads, keys: Heads, values: Heads, reach: Int[Array, "rows length"], window: int) -> Heads:
    """Each query sees its own key and the `reach` keys before that, where `reach` is less than `window`.

    The queries belong to the last keys. Only one block of them has scores at a time, in the backward pass too.
    """
    rows, length = reach.shape
    total = keys.shape[1]
    blocks = -(-length // BLOCK)
    size = -(-length // blocks)
    span = min(total, window + size - 1)

    def split(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0), (0, blocks * size - length)] + [(0, 0)] * (x.ndim - 2))
        return reshape(padded, rows, blocks, size, *x.shape[2:]).swapaxes(0, 1)

    def one_block(block: tuple[Array, Array, Array]) -> Array:
        queries, reach, own = block
        first = jnp.clip(own[0] - window + 1, 0, total - span)
        age = own[:, None] - (first + jnp.arange(span))[None]
        near_keys, near_values = (jax.lax.dynamic_slice_in_dim(x, first, span, axis=1) for x in (keys, values))
        return weigh(queries, near_keys, near_values, (age[None] >= 0) & (age[None] <= reach[..., None]))

    # Padding repeats the last position, so that no query is left without a key.
    own = jnp.minimum(total - length + jnp.arange(blocks * size), total - 1).reshape(blocks, size)
    mixed: Array = jax.lax.map(jax.checkpoint(one_block), (split(queries), split(reach), own))
    return reshape(mixed.swapaxes(0, 1), rows, blocks * size, *queries.shape[2:])[:, :length]


def weigh(queries: Heads, keys: Heads, values: Heads, visible: Bool[Array, "rows queries keys"]) -> Heads:
    """Attention over the visible keys, with the softmax in float32."""
    exact = precision(queries)
    scores = jnp.einsum("rqhc,rkhc->rhqk", queries, keys, precision=exact, preferred_element_type=jnp.float32)
    shares = jax.nn.softmax(jnp.where(visible[:, None], scores * queries.shape[-1] ** -0.5, -jnp.inf))
    return jnp.einsum("rhqk,rkhc->rqhc", shares.astype(values.dtype), values, precision=exact)
