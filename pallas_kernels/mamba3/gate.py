"""The scan's last step, for the backends and layouts whose kernels do not take it themselves."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..common.reshaping import reshape
from . import chunks
from .operands import NORM_EPSILON, Projection, ScanLayout, ScanOutput, ScanWeights
from .terms import Terms

type RankOutputs = Float[Array, "rows chunks rank size inner"]


def is_plain(layout: ScanLayout) -> bool:
    """Whether the step is only a product with silu(z), which the kernels fuse."""
    return layout.rank == 1 and not layout.output_norm


def by_rank(weight: Float[Array, "heads rank head_size"]) -> Float[Array, "1 1 rank 1 inner"]:
    return reshape(weight.astype(jnp.float32).swapaxes(0, 1), 1, 1, weight.shape[1], 1, -1)


def gate(out: RankOutputs, projection: Projection, weights: ScanWeights, layout: ScanLayout) -> ScanOutput:
    """Normalises each rank's output, gates it with z and sums over the ranks, in float32."""
    rows, length, _ = projection.shape
    *_, size, inner = out.shape
    out = out.astype(jnp.float32)
    z = chunks.split(projection[..., layout.columns["z"]], size)[:, :, None].astype(jnp.float32)
    if weights.out_norm is not None:
        by_head = reshape(out, *out.shape[:-1], layout.heads, -1)
        by_head *= jax.lax.rsqrt(jnp.mean(by_head**2, axis=-1, keepdims=True) + NORM_EPSILON)
        out = reshape(by_head, *out.shape) * by_rank(weights.out_norm[None, None])
    if weights.mimo_z is not None and weights.mimo_o is not None:
        z, out = z * by_rank(weights.mimo_z), out * by_rank(weights.mimo_o)
    y = jnp.sum(out * jax.nn.silu(z), axis=2)
    return reshape(y, rows, -1, inner)[:, :length].astype(projection.dtype)


def kernel_terms(terms: Terms, layout: ScanLayout) -> Terms:
    """Before an output norm, the kernels leave out what a token gives its own output, and `finish` adds it in float32.

    The norm cancels most of that term's gradient, and rounding to bfloat16 would swamp the rest.
    """
    if not layout.output_norm:
        return terms
    skip, cross = jax.tree.map(jnp.zeros_like, (terms.skip, terms.cross))
    return terms._replace(skip=skip, cross=cross)


@functools.partial(jax.checkpoint, static_argnums=(4,))  # Keeps nothing but its operands for the backward pass.
def finish(
    out: RankOutputs, projection: Projection, terms: Terms, weights: ScanWeights, layout: ScanLayout
) -> ScanOutput:
    """`gate`, for what a kernel made of `kernel_terms`."""
    if layout.output_norm:
        factor = terms.skip[..., None, None]
        if terms.cross is not None and weights.mimo_x is not None:
            mimo_x = weights.mimo_x.astype(jnp.float32)[None, None]
            factor = factor * mimo_x + jnp.sum(terms.cross[..., None] * mimo_x[:, :, :, None], axis=-2)
        x = reshape(projection[..., layout.columns["x"]].astype(jnp.float32), *terms.skip.shape, 1, -1)
        own = jnp.moveaxis(chunks.split(x * factor, out.shape[3]), 4, 2)
        out = out.astype(jnp.float32) + reshape(own, *out.shape)
    return gate(out, projection, weights, layout)
