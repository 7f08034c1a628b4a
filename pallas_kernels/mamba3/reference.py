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

    def step(state: ScanState, token: tuple[Array, Array]) -> tuple[ScanState, Array]:
        columns, is_start = token
        raw = {name: columns[span] for name, span in layout.columns.items()}
        ssm, angle, last_key, last_x = (jnp.where(is_start, 0, part) for part in state)

        z, x = raw["z"].reshape(layout.heads, -1), raw["x"].reshape(layout.heads, -1)
        dt = jax.nn.softplus(raw["dt"] + weights.dt_bias)
        rate = jnp.where(raw["A"] >= 0, 1 + raw["A"], 1 / (1 + jnp.abs(raw["A"])))
        decay = jnp.exp(-jnp.maximum(rate, MIN_DECAY_RATE) * dt)
        mix = jax.nn.sigmoid(raw["trap"])
        angle = (angle + jnp.outer(dt, jnp.pi * jnp.tanh(raw["angle"]))) % (2 * jnp.pi)
        key = _turn(_normalise(raw["B"], weights.B_norm)[None] + weights.B_bias, angle)
        query = _turn(_normalise(raw["C"], weights.C_norm)[None] + weights.C_bias, angle)

        ssm = decay[:, None, None] * (ssm + _outer((1 - mix) * dt, last_x, last_key)) + _outer(mix * dt, x, key)
        y = (jnp.sum(ssm * query[:, None, :], axis=-1) + weights.D[:, None] * x) * jax.nn.silu(z)
        return ScanState(ssm, angle, key, x), y.reshape(-1)

    state, y = jax.vmap(lambda state, *row: jax.lax.scan(step, state, row))(initial_state, projection, starts)
    return y, state


def _normalise(vector: Array, scale: Array) -> Array:
    return vector / jnp.sqrt(jnp.mean(vector**2) + NORM_EPSILON) * scale


def _turn(vectors: Array, angle: Array) -> Array:
    pairs = angle.shape[-1]
    real, imaginary, still = jnp.split(vectors, [pairs, 2 * pairs], axis=-1)
    turned = jax.lax.complex(real, imaginary) * jnp.exp(1j * angle)
    return jnp.concatenate([turned.real, turned.imag, still], axis=-1)


def _outer(scale: Array, x: Array, key: Array) -> Array:
    return scale[:, None, None] * x[:, :, None] * key[:, None, :]
