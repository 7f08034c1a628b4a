"""The table that tells the kernels where documents begin and end in each chunk."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .. import chunks
from ..chunks import Documents
from ..tables import CHUNK
from .tiles import EARLIER, LATER, Bounds


def make_bounds(documents: Documents) -> Bounds:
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


def angle_bounds(bounds: Bounds, rank: int) -> Bounds:
    """The bounds within each rank. Every rank has a copy of the angle steps, and must sum its own alone."""
    if rank == 1:
        return bounds
    rank_of = np.arange(CHUNK) * rank // CHUNK
    words = np.packbits(rank_of[:, None] == rank_of, axis=1, bitorder="little").view("<i4").T
    return bounds & np.concatenate([words, words, np.ones((1, CHUNK), np.int32)])[None, None]


def _bits_from(position: Array) -> Array:
    return jnp.where(position < 32, -1 << jnp.clip(position, 0, 31), 0)
