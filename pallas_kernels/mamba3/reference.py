"""The definition of the scan, one token at a time. It shares no arithmetic with the backends."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .operands import MIN_DECAY_RATE, NORM_EPSILON, ScanLayout, ScanState, ScanWeights, check_operands


def mamba3_reference(
    projection: Float[Array, "rows length width"],
    weights: ScanWeights,
    layout: ScanLayout,
    *,
    starts: Bool[Array, "rows length"] | None = None,
    initial_state: ScanState | None = None,
) -> tuple[Float[Array, "rows length inner"], ScanState]:
    """Returns what `mamba3_scan` does with `return_state`, in float32, or in float64 for a float64 projection."""
    check_operands(projection, weights, layout, starts, initial_state)
    rows, length, _ = projection.shape
    dtype = jnp.promote_types(projection.dtype, jnp.float32)
    if starts is None:
        starts = jnp.zeros((rows, length), bool)
    if initial_state is None:
        initial_state = ScanState.zeros(rows, layout)
    projection, weights, initial_state = jax.tree.map(lambda v: v.astype(dtype), (projection, weights, initial_state))
    heads, rank = layout.heads, layout.rank
    mimo_x, mimo_z, mimo_o = (1 if w is None else w for w in (weights.mimo_x, weights.mimo_z, weights.mimo_o))

    def head_vectors(raw: Array, scale: Array, bias: Array, angle: Array) -> Float[Array, "heads rank state"]:
        by_group = _normalise(raw.reshape(rank, layout.groups, -1), scale[None, None]).swapaxes(0, 1)
        by_head = jnp.repeat(by_group, heads // layout.groups, axis=0)
        return _turn(by_head + bias.reshape(by_head.shape), angle[:, None])

    def step(state: ScanState, token: tuple[Array, Array]) -> tuple[ScanState, Array]:
        columns, is_start = token
        raw = {name: columns[span] for name, span in layout.columns.items()}
        ssm, angle, last_key, last_x = (jnp.where(is_start, 0, part) for part in state)

        z, x = raw["z"].reshape(heads, 1, -1), raw["x"].reshape(heads, 1, -1)
        dt = jax.nn.softplus(raw["dt"] + weights.dt_bias)
        if layout.decay == "softplus":
            rate = jax.nn.softplus(raw["A"])
        else:
            rate = jnp.where(raw["A"] >= 0, 1 + raw["A"], 1 / (1 + jnp.abs(raw["A"])))
        decay = jnp.exp(-jnp.maximum(rate, MIN_DECAY_RATE) * dt)
        mix = jax.nn.sigmoid(raw["trap"])
        angle = (angle + jnp.outer(dt, jnp.pi * jnp.tanh(raw["angle"]))) % (2 * jnp.pi)
        key = head_vectors(raw["B"], weights.B_norm, weights.B_bias, angle)
        query = head_vectors(raw["C"], weights.C_norm, weights.C_bias, angle)

        ssm += _outer((1 - mix) * dt, last_x[:, None] * mimo_x, last_key.reshape(key.shape))
        ssm = decay[:, None, None] * ssm + _outer(mix * dt, x * mimo_x, key)
        y = jnp.sum(ssm[:, None] * query[:, :, None], axis=-1) + weights.D[:, None, None] * x * mimo_x
        if weights.out_norm is not None:
            y = _normalise(y, weights.out_norm.reshape(z.shape))
        y = jnp.sum(y * jax.nn.silu(z * mimo_z) * mimo_o, axis=1)
        return ScanState(ssm, angle, key.reshape(last_key.shape), x[:, 0]), y.reshape(-1)

    state, y = jax.vmap(lambda state, *row: jax.lax.scan(step, state, row))(initial_state, projection, starts)
    return y, state


def _normalise(vectors: Array, scale: Array) -> Array:
    return vectors / jnp.sqrt(jnp.mean(vectors**2, axis=-1, keepdims=True) + NORM_EPSILON) * scale


def _turn(vectors: Array, angle: Array) -> Array:
    pairs = angle.shape[-1]
    real, imaginary, still = jnp.split(vectors, [pairs, 2 * pairs], axis=-1)
    turned = jax.lax.complex(real, imaginary) * jnp.exp(1j * angle)
    return jnp.concatenate([turned.real, turned.imag, still], axis=-1)


def _outer(scale: Array, x: Array, key: Array) -> Array:
    """Sums the ranks' outer products."""
    return scale[:, None, None] * jnp.sum(x[..., :, None] * key[..., None, :], axis=1)
