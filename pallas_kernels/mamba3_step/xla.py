"""The step in plain JAX. It has no matmul, so XLA can fuse all that touches the state."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..common.reshaping import reshape
from ..mamba3.operands import NORM_EPSILON, ScanLayout, ScanState, ScanWeights, TokenProjection, TokenStarts
from ..mamba3.terms import head_vectors, rotate
from .scalars import coefficients


def step(
    projection: TokenProjection, weights: ScanWeights, layout: ScanLayout, state: ScanState, starts: TokenStarts
) -> tuple[Float[Array, "rows inner"], ScanState]:
    rows, heads, rank = len(projection), layout.heads, layout.rank
    raw = {name: projection[:, span].astype(jnp.float32) for name, span in layout.columns.items()}
    weights = jax.tree.map(lambda weight: weight[None], weights)
    ssm, angle, last_key, last_x = (jnp.where(starts.reshape(-1, *[1] * (v.ndim - 1)), 0, v) for v in state)

    dt, decay, previous, own = coefficients(raw["dt"] + weights.dt_bias, raw["A"], raw["trap"], layout.decay)
    angle = (angle + dt[..., None] * (math.pi * jnp.tanh(raw["angle"]))[:, None]) % math.tau

    def turned(name: str, scale: Array, bias: Array) -> Float[Array, "rows heads rank state"]:
        shared = _normalise(reshape(raw[name], rows, rank, layout.groups, -1)) * scale[None, None]
        return rotate(head_vectors(shared, bias), angle[:, :, None] / math.tau)

    def by_rank(values: Array, scale: Array | None) -> Float[Array, "rows heads rank head_size"]:
        values = reshape(values, rows, heads, -1, layout.head_size)
        return values if scale is None else values * scale

    key, query = turned("B", weights.B_norm, weights.B_bias), turned("C", weights.C_norm, weights.C_bias)
    x = by_rank(raw["x"], weights.mimo_x)
    ssm *= decay[..., None, None]
    for weight, values, keys in ((previous, by_rank(last_x, weights.mimo_x), last_key), (own, x, key)):
        values, keys = weight[..., None, None] * values, keys.reshape(key.shape)
        ssm += sum(values[:, :, r, :, None] * keys[:, :, r, None, :] for r in range(rank))

    y = jnp.stack([jnp.sum(ssm * query[:, :, r, None], axis=-1) for r in range(rank)], axis=2)
    y += weights.D[..., None, None] * x
    if weights.out_norm is not None:
        y = _normalise(y) * reshape(weights.out_norm, 1, heads, 1, -1)
    y = by_rank(y * jax.nn.silu(by_rank(raw["z"], weights.mimo_z)), weights.mimo_o).sum(axis=2)
    following = ScanState(ssm, angle, key.reshape(last_key.shape), reshape(raw["x"], *last_x.shape))
    return reshape(y, rows, -1).astype(projection.dtype), following


def _normalise(vectors: Array) -> Array:
    return vectors * jax.lax.rsqrt(jnp.mean(vectors**2, axis=-1, keepdims=True) + NORM_EPSILON)
