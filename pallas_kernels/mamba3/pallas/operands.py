"""The small arrays that XLA prepares for the kernels."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .. import chunks
from ..terms import Terms
from .tiles import CHUNK


class Tables(NamedTuple):
    """`Terms`, cut into chunks. The kernels' backward pass returns a gradient for each."""

    key: Float[Array, "rows chunks 64 128"]
    query: Float[Array, "rows chunks 64 128"]
    key_bias: Float[Array, "heads 128"]
    query_bias: Float[Array, "heads 128"]
    speed: Float[Array, "rows chunks 64 32"]
    scalars: Float[Array, "rows chunks heads 6 64"]


def make_tables(terms: Terms, documents: Int[Array, "rows chunks 64"]) -> Tables:
    elapsed, read, write = chunks.crossings(terms, documents)
    log_weight, skip, dt = (chunks.split_by_head(v, CHUNK) for v in (terms.log_weight, terms.skip, terms.dt))
    return Tables(
        key=chunks.split(terms.key.astype(jnp.bfloat16), CHUNK),
        query=chunks.split(terms.query.astype(jnp.bfloat16), CHUNK),
        key_bias=terms.key_bias,
        query_bias=terms.query_bias,
        speed=chunks.split(terms.speed, CHUNK),
        scalars=jnp.stack([elapsed, elapsed - log_weight, read, write, skip, dt], axis=3),
    )


def make_bounds(documents: Int[Array, "rows chunks 64"]) -> Int[Array, "rows chunks 3 64"]:
    mine, other = documents[..., :, None], documents[..., None, :]
    first, end = jnp.sum(other < mine, axis=-1, dtype=jnp.int32), jnp.sum(other <= mine, axis=-1, dtype=jnp.int32)
    return jnp.stack([first, end - 1, (documents == 0).astype(jnp.int32)], axis=2)
