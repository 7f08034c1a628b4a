"""What a segment store holds. Memory files hold these bits too, so they must never change."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Int32

SLOTS = 8
WORDS = 2 * SLOTS + 1  # A bucket is its segments' keys, then their values, then its epoch.

# A key is a tag that tells the bucket's contexts apart (20 bits), and synapses that play no part in matching it (12).
SYNAPSE_BITS = 12
# A value is a label (26 bits), a permanence (3) and an age (3). A free slot's is zero.
AGE_MASK = MAX_PERMANENCE = 7
PERMANENCE_SHIFT, LABEL_SHIFT, LABEL_MASK = 3, 6, 2**26 - 1

type Store = Int32[Array, "lanes buckets words"]
"""Each lane is a store of its own."""


class Visits(NamedTuple):
    """What each lane is shown, in the order of time."""

    buckets: Int32[Array, "lanes visits"]
    keys: Int32[Array, "lanes visits"]
    labels: Int32[Array, "lanes visits"]
    """What followed the context, to be learned. A visit with a negative label only looks."""
    epochs: Int32[Array, "lanes visits"]
    """A bucket that last learned in another epoch counts as empty, so a new epoch forgets everything at no cost."""


class Segments(NamedTuple):
    """The contents of some buckets."""

    keys: Int32[Array, "*buckets slots"]
    labels: Int32[Array, "*buckets slots"]
    permanences: Int32[Array, "*buckets slots"]
    """0 for a free slot."""

    @classmethod
    def unpack(cls, words: Int32[Array, "*buckets words"]) -> Self:
        values = words[..., SLOTS : 2 * SLOTS]
        return cls(words[..., :SLOTS], values >> LABEL_SHIFT & LABEL_MASK, values >> PERMANENCE_SHIFT & MAX_PERMANENCE)


def empty_store(lanes: int, buckets: int) -> Store:
    return jnp.zeros((lanes, buckets, WORDS), jnp.int32)
