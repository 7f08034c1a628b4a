"""The chunked scan in plain JAX, differentiated by JAX. It computes in float32 and runs on any device."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import backends
from ..common.reshaping import reshape
from . import chunks
from .gate import gate
from .operands import Projection, ScanLayout, ScanOutput, ScanWeights, Ssm, Starts
from .terms import KEY, QUERY, Terms, head_vectors, matmul_precision, rotate, wrap

CHUNK = 64
# A chunk's pairs grow with the square of its tokens times the rank. At this many, they take about what its state does.
MAX_SLOTS = 128


def attend(
    projection: Projection, terms: Terms, weights: ScanWeights, starts: Starts, ssm: Ssm | None, layout: ScanLayout
) -> tuple[ScanOutput, Ssm]:
    """Evaluates the sum in `terms`. Both states are turned so that the angle is zero where they stand."""
    # The intermediates are over ten times the projection. A CPU is shorter of time than of memory, and keeps them.
    run = _attend if backends.compute_capability() is None else jax.checkpoint(_attend, static_argnums=(5,))
    return run(projection, terms, weights, starts, ssm, layout)


def _attend(
    projection: Array, terms: Terms, weights: ScanWeights, starts: Array, ssm: Array | None, layout: ScanLayout
) -> tuple[Array, Array]:
    rows, length, _ = projection.shape
    rank = layout.rank
    size = min(CHUNK, length, max(MAX_SLOTS // rank, 1))
    einsum = functools.partial(jnp.einsum, precision=matmul_precision(projection))
    documents = chunks.document_numbers(starts, size)
    crossings = chunks.crossings(terms, documents)

    def in_slots(by_rank: Float[Array, "rows chunks heads rank size channels"]) -> Array:
        return reshape(by_rank, *by_rank.shape[:3], rank * size, -1)

    def per_slot(per_token: Float[Array, "rows chunks heads size"]) -> Array:
        return chunks.for_ranks(per_token, rank, axis=3)[..., None]

    x = reshape(projection[..., layout.columns["x"]].astype(jnp.float32), rows, length, layout.heads, -1)
    x = chunks.split_by_head(x, size)
    if weights.mimo_x is not None:
        x = in_slots(x[:, :, :, None] * weights.mimo_x.astype(jnp.float32)[None, None, :, :, None])

    # Angles start from zero in every chunk, so that neither they nor their gradients sum rounding errors over the row.
    steps = chunks.split_by_head(terms.dt, size)[..., None] * chunks.split(terms.speed, size)[:, :, None]
    turns = wrap(chunks.running_sum(wrap(steps), documents))
    vectors = chunks.split(terms.vectors.reshape(rows, length, 2, rank, layout.groups, -1), size)
    key, query = (jnp.moveaxis(head_vectors(vectors[:, :, :, i], terms.biases[:, i]), 2, 4) for i in (KEY, QUERY))
    key, query = (in_slots(rotate(unturned, turns[:, :, :, None])) for unturned in (key, query))

    def cross_chunk(ssm: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        written, kept, turned = chunk
        return rotate(kept[..., None, None] * ssm + written, -turned[..., None, :]), ssm

    written = einsum("rchsp,rchsn->rchpn", x * per_slot(crossings.write), key)
    per_chunk = tuple(v.swapaxes(0, 1) for v in (written, crossings.read[..., -1], turns[..., -1, :]))
    ssm = jnp.zeros_like(written[:, 0]) if ssm is None else ssm
    ssm, entering = jax.lax.scan(cross_chunk, ssm, per_chunk)

    pair_weights = chunks.for_ranks(chunks.for_ranks(_pair_weights(terms, documents), rank, axis=3), rank, axis=4)
    scores = einsum("rchtn,rchsn->rchts", query, key) * pair_weights
    if terms.cross is not None:
        cross = chunks.split_by_head(terms.cross, size).swapaxes(3, 4)[..., None]
        scores += reshape(cross * jnp.eye(size, dtype=jnp.float32).reshape(1, 1, 1, 1, size, 1, size), *scores.shape)
    out = (
        einsum("rchts,rchsp->rchtp", scores, x)
        + einsum("rchtn,rchpn->rchtp", query, entering.swapaxes(0, 1)) * per_slot(crossings.read)
        + x * per_slot(chunks.split_by_head(terms.skip, size))
    )
    out = reshape(out.swapaxes(2, 3), *out.shape[:2], rank, size, -1)
    return gate(out, projection, weights, layout), ssm


def _pair_weights(terms: Terms, documents: Array) -> Float[Array, "rows chunks heads size size"]:
    """decay(s, t) * weight[s] at [t, s], and zero unless s comes before t in the same document."""
    size = documents.shape[-1]
    log_decay = chunks.split_by_head(terms.log_decay, size)
    # One strong decay would round away the weak ones after it. Multiples of 1/256 sum exactly, and the rest is small.
    coarse = jax.lax.stop_gradient(jnp.round(log_decay * 256) / 256)
    whole, rest = chunks.running_sum(coarse, documents), chunks.running_sum(log_decay - coarse, documents)
    source = rest - chunks.split_by_head(terms.log_weight, size)
    exponent = (whole[..., :, None] - whole[..., None, :]) + (rest[..., :, None] - source[..., None, :])
    return jnp.exp2(jnp.where(chunks.earlier(documents)[:, :, None], exponent, -jnp.inf))
