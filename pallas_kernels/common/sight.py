"""Which earlier tokens a token sees in a packed row, and so which tiles of queries and keys meet."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int


def reaches(starts: Bool[Array, "rows length"] | None, shape: tuple[int, int], most: int) -> Int[Array, "rows length"]:
    """How many tokens before it each token sees: those of its document, up to `most`."""
    position = lax.broadcasted_iota(jnp.int32, shape, 1)
    in_document = position if starts is None else position - lax.cummax(jnp.where(starts, position, 0), axis=1)
    return jnp.minimum(in_document, min(most, shape[1]))


def first_seen(reach: Int[Array, "rows tiles tile"]) -> Int[Array, "rows tiles"]:
    """The first tile of keys that any of a tile's queries sees. No query sees further back than the one before it."""
    return _index(reach) + -reach[:, :, 0] // reach.shape[2]


def first_seen_whole(reach: Int[Array, "rows tiles tile"]) -> Int[Array, "rows tiles"]:
    """The first tile of keys that begins within the reach of all of a tile's queries."""
    return _index(reach) + 1 - (reach[:, :, -1] + 1) // reach.shape[2]


def last_seeing(first: Int[Array, "rows tiles"]) -> Int[Array, "rows tiles"]:
    """For each tile of keys, the last tile of queries whose `first` is no later than it."""
    return jnp.sum(first[:, None, :] <= _index(first)[:, :, None], axis=2, dtype=jnp.int32) - 1


def _index(table: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, table.shape[:2], 1)
