"""The small arrays that XLA prepares for the Pallas and the Triton kernels."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from . import chunks
from .chunks import Documents
from .terms import Terms

CHUNK = 64
# The rows of the table of per-token scalars. A pair s < t weighs exp2(ELAPSED[t] - SOURCE[s]).
SCALARS = ELAPSED, SOURCE, READ, WRITE, SKIP, DT = range(6)
# MIMO adds a row for each side and rank: the factor between a slot on that side and that rank of its own token.
CROSS = len(SCALARS)

type Vectors = Float[Array, "rows chunks 64 vectors"]
type Angles = Float[Array, "rows chunks heads 64 angles"]
type TiledSsm = Float[Array, "rows heads head_tile state"]
type ChunkStates = Float[Array, "rows chunks heads head_tile state"]


class Tables(NamedTuple):
    """`Terms`, cut into chunks of 64 slots. The kernels' backward pass returns a gradient for each."""

    vectors: Vectors
    biases: Float[Array, "heads 2 *rank 128"]
    speed: Float[Array, "rows chunks 64 32"]
    scalars: Float[Array, "rows chunks heads scalars 64"]


class Operands(NamedTuple):
    """What a backend's kernels read, forwards and backwards: arrays outside a kernel, and references inside."""

    projection: Any
    tables: Tables
    bounds: Any  # Where documents begin and end, in the backend's own form.
    angles: Any
    mimo_x: Any = None


def make_tables(terms: Terms, documents: Documents) -> Tables:
    """Every rank of a token gets the token's scalars. For MIMO, `CROSS` describes the rows after them."""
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
