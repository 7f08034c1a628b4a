"""Turns the projection's small fields into the terms of a strictly causal linear attention.

Unrolling the recurrence within a document gives, per head,

    y[t] = silu(z[t]) * (skip[t] x[t] + sum over s < t of decay(s, t) weight[s] (q[t] . k[s]) x[s])

with decay(s, t) the product of the decays of tokens s + 1 to t. The trapezoid's second term is folded into the earlier
token's `weight`. A token's effect on its own output goes into `skip`, where the rotation cancels. That keeps the
largest term out of the sums that make the gradients of the decay and the angle, which its rounding error would swamp.

MIMO gives a token one query, key and scaled x for each rank. Every query reads every key of the earlier tokens, and
`cross` takes over from `skip` for the keys of its own token. The gate then applies to each rank (`gate.py`).
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..common.reshaping import fence, reshape
from .operands import MIN_DECAY_RATE, NORM_EPSILON, ScanLayout, ScanWeights, Starts

KEY, QUERY = range(2)
EXACT = jax.lax.Precision.HIGHEST
# Both are at the edge of what float32 holds. The first bounds a chunk's running sum; the second keeps a log finite.
MIN_LOG2_DECAY = -126.0
MIN_WEIGHT = 1e-30


class Terms(NamedTuple):
    """Float32, but for `vectors`, which have the projection's dtype. Angles are in turns and logarithms to base 2.

    The key and the query are `vectors` plus a head's bias, rotated. If a token has several of each, `sets` is two axes:
    rank and groups. For MIMO, `skip` is D alone, and `cross[i, j]` leads from x of rank j to the output of rank i.
    """

    vectors: Float[Array, "rows length 2 *sets state"]  # B and C, normalised.
    biases: Float[Array, "heads 2 *rank state"]
    speed: Float[Array, "rows length angles"]  # The angle advances by `dt * speed` at each token.
    dt: Float[Array, "rows length heads"]
    log_decay: Float[Array, "rows length heads"]  # What a token does to the state before it.
    log_weight: Float[Array, "rows length heads"]  # How strongly a token is written for later ones to read.
    skip: Float[Array, "rows length heads"]  # The factor from a token's x to its own output.
    cross: Float[Array, "rows length heads rank rank"] | None


def make_terms(
    raw_vectors: Float[Array, "rows length vectors"],
    rest: Float[Array, "rows length rest"],
    weights: ScanWeights,
    layout: ScanLayout,
    starts: Starts,
) -> tuple[Terms, Float[Array, "rows heads"]]:
    """From what `split_fields` gives, the terms and the trapezoid's weight for the token before the first."""
    offset = layout.columns["C"].stop

    def field(name: str) -> Array:
        span = layout.columns[name]
        return rest[..., span.start - offset : span.stop - offset].astype(jnp.float32)

    weights = jax.tree.map(lambda weight: weight.astype(jnp.float32), weights)
    rows, length, _ = rest.shape
    sets = (layout.rank, layout.groups) if layout.rank * layout.groups > 1 else ()
    raw_vectors = reshape(raw_vectors, rows, length, 2, *sets, -1)
    scales = jnp.stack([weights.B_norm, weights.C_norm])
    vectors = fence(_normalise(raw_vectors, scales), *raw_vectors.shape[3:])  # The kernels join these axes again.
    biases = jnp.stack([weights.B_bias, weights.C_bias], axis=1)
    dt = jax.nn.softplus(field("dt") + weights.dt_bias[None, None])
    rate = jnp.maximum(_decay_rate(field("A"), layout), MIN_DECAY_RATE)
    own = dt * jax.nn.sigmoid(field("trap"))
    previous = jnp.where(starts[..., None], 0, dt * jax.nn.sigmoid(-field("trap")))
    weight = own + jnp.pad(previous[:, 1:], ((0, 0), (0, 1), (0, 0)))

    # An output norm magnifies the error of a `skip` near zero, so that is then made from unrounded vectors.
    factors = _normalise(raw_vectors.astype(jnp.float32), scales) if layout.output_norm else vectors
    overlap = _overlaps(factors, biases) if sets else _overlap(factors, biases, weights)
    is_mimo = layout.rank > 1
    terms = Terms(
        vectors=vectors,
        biases=biases,
        speed=jnp.tanh(field("angle")) / 2,
        dt=dt,
        log_decay=jnp.maximum(-rate * dt * math.log2(math.e), MIN_LOG2_DECAY),
        log_weight=jnp.log2(jnp.maximum(weight, MIN_WEIGHT)),
        skip=(jnp.zeros_like(own) if is_mimo else own * overlap.reshape(own.shape)) + weights.D[None, None],
        cross=own[..., None, None] * overlap if is_mimo else None,
    )
    return terms, previous[:, 0]


def head_vectors(
    vectors: Float[Array, "*batch rank groups state"], biases: Float[Array, "heads *rank state"]
) -> Float[Array, "*batch heads rank state"]:
    """Every head's keys or queries before they turn, in float32."""
    *batch, rank, groups, size = vectors.shape
    shared = vectors.astype(jnp.float32).swapaxes(-2, -3)[..., None, :, :]
    return reshape(shared + reshape(biases, *[1] * len(batch), groups, -1, rank, size), *batch, -1, rank, size)


def matmul_precision(projection: Array) -> jax.lax.Precision:
    """Full float32 products for a float32 projection. A narrower one gets TF32 on GPUs, which is finer than it is."""
    return EXACT if projection.dtype.itemsize >= 4 else jax.lax.Precision.DEFAULT


def rotate(
    vectors: Float[Array, "*batch state"], turns: Float[Array, "*#batch angles"]
) -> Float[Array, "*batch state"]:
    """Turns channel i and channel i + angles together, as a complex number."""
    pairs = turns.shape[-1]
    real, imaginary, still = jnp.split(vectors, [pairs, 2 * pairs], axis=-1)
    cos, sin = jnp.cos(math.tau * turns), jnp.sin(math.tau * turns)
    return jnp.concatenate([real * cos - imaginary * sin, real * sin + imaginary * cos, still], axis=-1)


def wrap(turns: Array) -> Array:
    """The same angle, within half a turn of zero. Exact in floating point."""
    return turns - jnp.round(turns)


def _decay_rate(raw: Array, layout: ScanLayout) -> Array:
    if layout.decay == "softplus":
        return jax.nn.softplus(raw)
    return jnp.where(raw >= 0, 1 + raw, 1 / (1 + jnp.abs(raw)))


def _normalise(vectors: Array, scale: Array) -> Array:
    wide = vectors.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + NORM_EPSILON)
    return (wide * jnp.expand_dims(scale, (0, 1, *range(3, wide.ndim - 1)))).astype(vectors.dtype)


def _overlap(vectors: Array, biases: Array, weights: ScanWeights) -> Float[Array, "rows length heads"]:
    """(C + C_bias) . (B + B_bias), multiplied out so that nothing is per token, head and channel."""
    return (
        jnp.sum(vectors[:, :, KEY].astype(jnp.float32) * vectors[:, :, QUERY].astype(jnp.float32), -1, keepdims=True)
        + _dot("rtn,hn->rth", reshape(vectors, *vectors.shape[:2], -1), reshape(biases[:, ::-1], len(biases), -1))
        + jnp.sum(weights.B_bias * weights.C_bias, axis=-1)[None, None]
    )


def _overlaps(vectors: Array, biases: Array) -> Float[Array, "rows length heads rank rank"]:
    """`_overlap` with groups, for the query of rank i and the key of rank j."""
    rows, length, _, rank, groups, size = vectors.shape
    key, query = vectors[:, :, KEY], vectors[:, :, QUERY]
    key_bias, query_bias = (reshape(biases[:, side], groups, -1, rank, size) for side in (KEY, QUERY))
    shared = jnp.sum(query[:, :, :, None].astype(jnp.float32) * key[:, :, None].astype(jnp.float32), axis=-1)
    overlaps = (
        jnp.moveaxis(shared, -1, 2)[:, :, :, None]
        + _dot("rtign,ghjn->rtghij", query, key_bias)
        + _dot("rtjgn,ghin->rtghij", key, query_bias)
        + jnp.sum(query_bias[:, :, :, None] * key_bias[:, :, None], axis=-1)[None, None]
    )
    return reshape(overlaps, rows, length, -1, rank, rank)


def _dot(subscripts: str, vectors: Array, biases: Array) -> Array:
    products = jnp.einsum(subscripts, vectors, biases.astype(vectors.dtype), precision=matmul_precision(vectors))
    return products.astype(jnp.float32)
