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


def make_bounds(documents: Int[Array, "rows chunks 64"]) -> Int[Array, "rows chunks 5 64"]:
    earlier = chunks.earlier(documents)
    bits = 1 << jnp.arange(32, dtype=jnp.int32)
    words = [jnp.sum(jnp.where(half, bits, 0), axis=-1) for m in (earlier, earlier.mT) for half in jnp.split(m, 2, -1)]
    return jnp.stack([*words, (documents == 0).astype(jnp.int32)], axis=2)
