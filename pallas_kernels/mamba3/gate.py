"""The scan's last step, for the backends and layouts whose kernels do not take it themselves."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from . import chunks
from .operands import NORM_EPSILON, ScanLayout, ScanWeights


def is_plain(layout: ScanLayout) -> bool:
    """Whether the step is only a product with silu(z), which the kernels fuse."""
    return layout.rank == 1 and not layout.output_norm


def by_rank(weight: Float[Array, "heads rank head_size"]) -> Float[Array, "1 1 rank 1 inner"]:
    return weight.astype(jnp.float32).swapaxes(0, 1).reshape(1, 1, weight.shape[1], 1, -1)


def gate(
    out: Float[Array, "rows chunks rank size inner"],
    projection: Float[Array, "rows length width"],
    weights: ScanWeights,
    layout: ScanLayout,
) -> Float[Array, "rows length inner"]:
    """Normalises each rank's output, gates it with z and sums over the ranks, in float32."""
    rows, length, _ = projection.shape
    *_, size, inner = out.shape
    out = out.astype(jnp.float32)
    z = chunks.split(projection[..., layout.columns["z"]], size)[:, :, None].astype(jnp.float32)
    if weights.out_norm is not None:
        by_head = out.reshape(*out.shape[:-1], layout.heads, -1)
        by_head *= jax.lax.rsqrt(jnp.mean(by_head**2, axis=-1, keepdims=True) + NORM_EPSILON)
        out = by_head.reshape(out.shape) * by_rank(weights.out_norm[None, None])
    if weights.mimo_z is not None and weights.mimo_o is not None:
        z, out = z * by_rank(weights.mimo_z), out * by_rank(weights.mimo_o)
    y = jnp.sum(out * jax.nn.silu(z), axis=2)
    return y.reshape(rows, -1, inner)[:, :length].astype(projection.dtype)


lean_gate = jax.checkpoint(gate, static_argnums=(3,))  # Keeps nothing but its operands for the backward pass.
