"""The small arrays that XLA prepares for the kernels."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .. import chunks
from ..terms import Terms
from .tiles import CHUNK, EARLIER, LATER


class Tables(NamedTuple):
    """`Terms`, cut into chunks of 64 slots. The kernels' backward pass returns a gradient for each."""

    vectors: Float[Array, "rows chunks 64 vectors"]
    biases: Float[Array, "heads 2 *rank 128"]
    speed: Float[Array, "rows chunks 64 32"]
    scalars: Float[Array, "rows chunks heads scalars 64"]


def make_tables(terms: Terms, documents: Int[Array, "rows chunks size"]) -> Tables:
    """Every rank of a token gets the token's scalars. For MIMO, `tiles.CROSS` describes the rows after them."""
    size = documents.shape[-1]
    rank = CHUNK // size
    elapsed, read, write = chunks.crossings(terms, documents)
    log_weight, skip, dt = (chunks.split_by_head(v, size) for v in (terms.log_weight, terms.skip, terms.dt))
    if terms.cross is None:
        vectors = chunks.split(terms.vectors.reshape(*terms.vectors.shape[:2], -1), size)
    else:
        vectors = jnp.moveaxis(chunks.split(terms.vectors, size), 4, 2).reshape(*documents.shape[:2], CHUNK, -1)
    speed = chunks.for_ranks(chunks.split(terms.speed, size), rank, axis=2)
    scalars = chunks.for_ranks(jnp.stack([elapsed, elapsed - log_weight, read, write, skip, dt], axis=3), rank, axis=4)
    if terms.cross is not None:
        for_keys = jnp.moveaxis(chunks.split_by_head(terms.cross, size), 3, 5)
        sides = [side.reshape(*side.shape[:4], CHUNK) for side in (for_keys, for_keys.swapaxes(3, 4))]
        scalars = jnp.concatenate([scalars, *sides], axis=3)
    return Tables(vectors, terms.biases, speed, scalars)


def make_bounds(documents: Int[Array, "rows chunks size"]) -> Int[Array, "rows chunks 5 64"]:
    """The table that `tiles.BOUNDS` describes. A slot meets every rank of the other tokens."""
    size = documents.shape[-1]
    mine, other = documents[..., :, None], documents[..., None, :]
    first, end = (jnp.sum(before, axis=-1, dtype=jnp.int32) for before in (other < mine, other <= mine))
    token = jnp.arange(size, dtype=jnp.int32)[None, None]
    words = [
        _bits_from(start - offset) & ~_bits_from(stop - offset)
        for start, stop in ((first, token), (token + 1, end))
        for offset in (0, 32)
    ]
    if size < CHUNK:  # All tokens are in the first word, and the product repeats them for each rank.
        words = [
            words[which] * sum(1 << bit for bit in range(0, 32, size)) for which in (EARLIER, EARLIER, LATER, LATER)
        ]
    return chunks.for_ranks(jnp.stack([*words, (documents == 0).astype(jnp.int32)], axis=2), CHUNK // size, axis=3)


def angle_bounds(bounds: Int[Array, "rows chunks 5 64"], rank: int) -> Int[Array, "rows chunks 5 64"]:
    """The bounds within each rank. Every rank has a copy of the angle steps, and must sum its own alone."""
    if rank == 1:
        return bounds
    rank_of = np.arange(CHUNK) * rank // CHUNK
    words = np.packbits(rank_of[:, None] == rank_of, axis=1, bitorder="little").view("<i4").T
    return bounds & np.concatenate([words, words, np.ones((1, CHUNK), np.int32)])[None, None]


def _bits_from(position: Array) -> Array:
    return jnp.where(position < 32, -1 << jnp.clip(position, 0, 31), 0)
