"""The chunked scan in plain JAX, differentiated by JAX. It computes in float32 and runs on any device."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .. import backends
from . import chunks
from .operands import ScanLayout
from .terms import KEY, QUERY, Terms, matmul_precision, rotate, wrap

CHUNK = 64


def attend(
    projection: Float[Array, "rows length width"],
    terms: Terms,
    starts: Bool[Array, "rows length"],
    ssm: Float[Array, "rows heads head_size state"] | None,
    layout: ScanLayout,
) -> tuple[Float[Array, "rows length inner"], Float[Array, "rows heads head_size state"]]:
    """Evaluates the sum in `terms`. Both states are turned so that the angle is zero where they stand."""
    # The intermediates are over ten times the projection. A CPU is shorter of time than of memory, and keeps them.
    run = _attend if backends.compute_capability() is None else jax.checkpoint(_attend, static_argnums=(4,))
    return run(projection, terms, starts, ssm, layout)


def _attend(
    projection: Array, terms: Terms, starts: Array, ssm: Array | None, layout: ScanLayout
) -> tuple[Array, Array]:
    rows, length, _ = projection.shape
    size = min(CHUNK, length)
    einsum = functools.partial(jnp.einsum, precision=matmul_precision(projection))
    z, x = (projection[..., layout.columns[name]].astype(jnp.float32) for name in "zx")
    x = chunks.split_by_head(x.reshape(rows, length, layout.heads, -1), size)
    documents = chunks.document_numbers(starts, size)
    crossings = chunks.crossings(terms, documents)

    # Angles start from zero in every chunk, so that neither they nor their gradients sum rounding errors over the row.
    steps = chunks.split_by_head(terms.dt, size)[..., None] * chunks.split(terms.speed, size)[:, :, None]
    turns = wrap(chunks.running_sum(wrap(steps), documents))
    vectors = chunks.split(terms.vectors, size).astype(jnp.float32)
    key, query = (rotate(vectors[:, :, None, :, i] + terms.biases[None, None, :, None, i], turns) for i in (KEY, QUERY))

    def cross_chunk(ssm: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        written, kept, turned = chunk
        return rotate(kept[..., None, None] * ssm + written, -turned[..., None, :]), ssm

    written = einsum("rchsp,rchsn->rchpn", x * crossings.write[..., None], key)
    per_chunk = tuple(v.swapaxes(0, 1) for v in (written, crossings.read[..., -1], turns[..., -1, :]))
    ssm = jnp.zeros_like(written[:, 0]) if ssm is None else ssm
    ssm, entering = jax.lax.scan(cross_chunk, ssm, per_chunk)

    scores = einsum("rchtn,rchsn->rchts", query, key) * _pair_weights(terms, documents)
    y = (
        einsum("rchts,rchsp->rchtp", scores, x)
        + einsum("rchtn,rchpn->rchtp", query, entering.swapaxes(0, 1)) * crossings.read[..., None]
        + x * chunks.split_by_head(terms.skip, size)[..., None]
    )
    y = y.swapaxes(2, 3).reshape(rows, -1, z.shape[-1])[:, :length]
    return (y * jax.nn.silu(z)).astype(projection.dtype), ssm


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
