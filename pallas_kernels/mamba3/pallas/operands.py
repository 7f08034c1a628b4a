"""The small arrays that XLA prepares for the kernels."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .. import chunks
from ..terms import Terms
from .tiles import CHUNK


class Tables(NamedTuple):
    """`Terms`, cut into chunks. The kernels' backward pass returns a gradient for each."""

    vectors: Float[Array, "rows chunks 64 256"]
    biases: Float[Array, "heads 2 128"]
    speed: Float[Array, "rows chunks 64 32"]
    scalars: Float[Array, "rows chunks heads 6 64"]


def make_tables(terms: Terms, documents: Int[Array, "rows chunks 64"]) -> Tables:
    elapsed, read, write = chunks.crossings(terms, documents)
    log_weight, skip, dt = (chunks.split_by_head(v, CHUNK) for v in (terms.log_weight, terms.skip, terms.dt))
    return Tables(
        vectors=chunks.split(terms.vectors.reshape(*terms.vectors.shape[:2], -1), CHUNK),
        biases=terms.biases,
        speed=chunks.split(terms.speed, CHUNK),
        scalars=jnp.stack([elapsed, elapsed - log_weight, read, write, skip, dt], axis=3),
    )


def make_bounds(documents: Int[Array, "rows chunks 64"]) -> Int[Array, "rows chunks 5 64"]:
    """The table that `tiles.BOUNDS` describes."""
    mine, other = documents[..., :, None], documents[..., None, :]
    first, end = (jnp.sum(before, axis=-1, dtype=jnp.int32) for before in (other < mine, other <= mine))
    token = jnp.arange(CHUNK, dtype=jnp.int32)[None, None]
    words = [
        _bits_from(start - offset) & ~_bits_from(stop - offset)
        for start, stop in ((first, token), (token + 1, end))
        for offset in (0, 32)
    ]
    return jnp.stack([*words, (documents == 0).astype(jnp.int32)], axis=2)


def _bits_from(position: Array) -> Array:
    return jnp.where(position < 32, -1 << jnp.clip(position, 0, 31), 0)
