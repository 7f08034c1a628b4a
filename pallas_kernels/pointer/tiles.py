"""What the backends take, and the arithmetic on one tile of scores, which XLA and the Pallas kernels both run.

Scores are logarithms to base 2. A query's keys are hits, whose label is its target, or misses. Each kind has its own
running maximum, so hits far below the best score keep their precision, and a score still takes one exponential.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

TILE = 64  # The kernels' tokens to a tile.
LOG2_E = math.log2(math.e)
# The rows of `Operands.tokens`. A query sees as many of the tokens before it as its reach.
LABEL, TARGET, REACH = range(3)


class Operands(NamedTuple):
    """The op's operands, cut into tiles of tokens."""

    queries: Float[Array, "rows tiles tile size"]
    keys: Float[Array, "rows tiles tile size"]
    slope: Float[Array, " 1"]
    tokens: Int[Array, "rows tiles 3 tile"]
    first: Int[Array, "rows tiles"]  # The first tile of keys that a tile's queries see.
    last: Int[Array, "rows tiles"]  # The last tile of queries that see a tile's keys.


class Sums(NamedTuple):
    """An online softmax: each query's highest score so far, and its sum of `exp2(score - highest)`."""

    miss_max: Array
    miss_sum: Array
    hit_max: Array
    hit_sum: Array

    def logs(self) -> list[Array]:
        """The logsumexp of the misses and that of the hits. Where there is none, it is the starting maximum."""
        return [highest + jnp.log2(jnp.where(total == 0, 1.0, total)) for highest, total in (self[:2], self[2:])]


def log_distances(distance: Array) -> Array:
    return jnp.log2(jnp.maximum(distance, 1.0))


def masked_scores(products: Array, bias: Array, distance: Array, reach: Array) -> Array:
    return jnp.where((distance > 0) & (distance <= reach), products * LOG2_E + bias, -jnp.inf)


def accumulate(sums: Sums, scores: Array, is_hit: Array, broadcast: Callable[[Array], Array]) -> Sums:
    """Adds a tile whose last axis is the keys. `broadcast` repeats each query's number along that axis."""
    miss_max = jnp.maximum(sums.miss_max, jnp.where(is_hit, -jnp.inf, scores).max(axis=-1))
    hit_max = jnp.maximum(sums.hit_max, jnp.where(is_hit, scores, -jnp.inf).max(axis=-1))
    terms = jnp.exp2(scores - jnp.where(is_hit, broadcast(hit_max), broadcast(miss_max)))
    miss_sum = sums.miss_sum * jnp.exp2(sums.miss_max - miss_max) + jnp.where(is_hit, 0.0, terms).sum(axis=-1)
    hit_sum = sums.hit_sum * jnp.exp2(sums.hit_max - hit_max) + jnp.where(is_hit, terms, 0.0).sum(axis=-1)
    return Sums(miss_max, miss_sum, hit_max, hit_sum)


def score_gradients(scores: Array, is_hit: Array, softmax: Sequence[Array]) -> Array:
    """`softmax` has each query's logsumexp of misses, that of hits, and the cotangents of those two."""
    log_miss, log_hit, d_miss, d_hit = softmax
    return jnp.exp2(scores - jnp.where(is_hit, log_hit, log_miss)) * jnp.where(is_hit, d_hit, d_miss)
