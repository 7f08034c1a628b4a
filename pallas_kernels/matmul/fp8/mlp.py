"""The gated MLP, with all six matmuls in FP8, and all that it keeps for its gradient too.

Its input is a normed vector, so the weights bound what a kernel will write before that kernel runs.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend
from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref, f32
from pallas_kernels.matmul.fp8.cast import rounded_both_ways
from pallas_kernels.matmul.fp8.scaled import (
    FINE,
    LEAST_UNIT,
    MOST,
    WIDE,
    Normed,
    Scaled,
    longest_row,
    product,
    rounded,
    unit_for,
)
from pallas_kernels.matmul.fp8.support import uses_kernels
from pallas_kernels.matmul.gating import HALF, values_beside_gates
from pallas_kernels.matmul.pipeline import COLUMNS, PIECE, Block, Shape, piece

STEEPEST = 1.1  # The greatest slope of silu.
OUTSIZED = 3  # Times the mean bound of a channel.


class _Saved(NamedTuple):
    turned_x: Scaled
    up: Scaled
    down: Scaled
    projected: Scaled
    turned_gated: Scaled
    most_gain: Float[Array, ""]
    """No value of `projected`'s gradient exceeds this times the norm of its token's gradient."""


def gated_mlp(
    x: Float[Array, "tokens width"], up: Array, down: Array, normed: Normed, backend: Backend
) -> Float[Array, "tokens width"]:
    fused = uses_kernels("the FP8 gated MLP", backend, Shape(len(x), *down.shape), x.dtype)
    return _mlp(fused, x, *_levelled(up.astype(x.dtype), down.astype(x.dtype), normed), normed)


def _reach(up: Array, normed: Normed) -> Float[Array, " 2*hidden"]:
    """The most that each value and gate can be: a product of two vectors is at most that of their norms."""
    return jnp.sqrt(len(up) * jnp.square(normed.scale[:, None] * up.astype(f32)).sum(axis=0))


def _levelled(up: Array, down: Array, normed: Normed) -> tuple[Array, Array]:
    """The same MLP, with a power of two moved from each outsized channel's value to its row of `down`.

    All channels share one unit, in which a single such channel would leave the others no digits.
    """
    bounds = _reach(jax.lax.stop_gradient(up), normed).reshape(2, -1).prod(axis=0)
    excess = bounds / jnp.maximum(OUTSIZED * bounds.mean(), LEAST_UNIT)
    moved = jnp.maximum(unit_for(MOST[FINE] * excess), 1).astype(up.dtype)
    return up / jnp.concatenate([moved, jnp.ones_like(moved)])[None], down * moved[:, None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mlp(fused: bool, x: Array, up: Array, down: Array, normed: Normed) -> Array:
    return _forward(fused, x, up, down, normed)[0]


def _forward(fused: bool, x: Array, up: Array, down: Array, normed: Normed) -> tuple[Array, _Saved]:
    reach = _reach(up, normed)
    units = unit_for(reach.max()), unit_for(reach.reshape(2, -1).prod(axis=0).max())
    plain_x, turned_x = _both_ways(fused, x, normed.unit)
    down_norm = longest_row(down)
    up8, down8 = rounded(up), rounded(down, unit_for(down_norm))
    projected, gated, turned_gated = (_up_pallas if fused else _up_xla)(plain_x, up8, *units)
    saved = _Saved(turned_x, up8, down8, projected, turned_gated, STEEPEST * reach.max() * down_norm)
    return product(gated, down8.T, x.dtype), saved


def _backward(fused: bool, saved: _Saved, d_y: Array) -> tuple[Array, Array, Array, None]:
    turned_x, up, down, projected, turned_gated, most_gain = saved
    norm = longest_row(d_y)
    plain_d_y, turned_d_y = _both_ways(fused, d_y, unit_for(norm))
    gradient = _gate_gradient_pallas if fused else _gate_gradient_xla
    # The bound is far above a typical value, which only the wide format can afford.
    d_projected, turned = gradient(plain_d_y, down, projected, unit_for(most_gain * norm, WIDE))
    d_up = product(turned_x, turned, d_y.dtype, long=True)
    d_down = product(turned_gated, turned_d_y, d_y.dtype, long=True)
    return product(d_projected, up, d_y.dtype), d_up, d_down, None


_mlp.defvjp(_forward, _backward)


def _both_ways(fused: bool, x: Array, unit: Array) -> tuple[Scaled, Scaled]:
    return rounded_both_ways(x, unit) if fused else (rounded(x, unit), rounded(x, unit).T)


def _gate_gradients(d_gated: Array, value: Array, gate: Array, unit: Array) -> tuple[Array, Array]:
    """The gradients of the value and the gate. They come in `unit`, and their gradients go in it."""
    half = gate * (0.5 * unit)
    tanh = jnp.tanh(half)
    passed = d_gated * (0.5 + 0.5 * tanh)
    return passed * gate, passed * value * (1 + half - half * tanh)


def _up_xla(x: Scaled, up: Scaled, projected_unit: Array, gated_unit: Array) -> tuple[Scaled, Scaled, Scaled]:
    """`x @ up`, its SwiGLU, and that transposed."""
    projected = product(x, up.T, f32)
    value, gate = jnp.split(projected, 2, axis=1)
    gated = rounded(value * mosaic.silu(gate), gated_unit)
    return rounded(projected, projected_unit), gated, gated.T


def _gate_gradient_xla(d_y: Scaled, down: Scaled, projected: Scaled, unit: Array) -> tuple[Scaled, Scaled]:
    """The gradient of `projected`, and its transpose."""
    value, gate = jnp.split(projected.values.astype(f32), 2, axis=1)
    halves = _gate_gradients(product(d_y, down, f32), value, gate, projected.unit)
    d_projected = rounded(jnp.hstack(halves) * projected.unit, unit, WIDE)
    return d_projected, d_projected.T


def _up_pallas(x: Scaled, up: Scaled, projected_unit: Array, gated_unit: Array) -> tuple[Scaled, Scaled, Scaled]:
    (tokens, width), hidden = x.values.shape, up.values.shape[1] // 2
    shape = Shape(tokens, 2 * hidden, width)

    def fp8_up_swiglu(factors: Ref, x: Ref, up: Ref, projected: Ref, gated: Ref, turned: Ref, **smem: Ref) -> None:
        block = Block(shape, smem)

        def finish(scales: list[Array], tile: Array, sums: Array, take: Any) -> list[Array]:
            to_gate, to_projected, to_gated = scales
            for index in range(HALF // PIECE):
                column = tile * HALF + index * PIECE
                value, gate = (piece(sums, first + index) for first in (0, HALF // PIECE))
                block.store_pair(projected, (column, hidden + column), (value * to_projected, gate * to_projected))
                block.store_both_ways(gated, turned, column, value * to_gated * mosaic.silu(gate * to_gate))
            return scales

        block.multiply(x, up, finish, begin=lambda: [factors[index] for index in range(3)])

    factors = x.unit * up.unit / jnp.stack([1.0, projected_unit, gated_unit])
    write = [((tokens, 2 * hidden), FINE), ((tokens, hidden), FINE), ((hidden, tokens), FINE)]
    launch = shape.kernel(fp8_up_swiglu, write, FINE, FINE)
    projected, gated, turned = launch(factors, x.values, values_beside_gates(up.values))
    return Scaled(projected, projected_unit), Scaled(gated, gated_unit), Scaled(turned, gated_unit)


def _gate_gradient_pallas(d_y: Scaled, down: Scaled, projected: Scaled, unit: Array) -> tuple[Scaled, Scaled]:
    tokens, (hidden, width) = len(d_y.values), down.values.shape
    shape = Shape(tokens, hidden, width)

    def fp8_gate_gradient(factors: Ref, d_y: Ref, down: Ref, kept: Ref, plain: Ref, turned: Ref, **smem: Ref) -> None:
        block = Block(shape, smem, beside=[(kept, 0), (kept, hidden)])

        def finish(scales: list[Array], tile: Array, sums: Array, take: Any) -> list[Array]:
            for index in range(COLUMNS // PIECE):
                value, gate = (each.astype(f32) for each in take(index))
                halves = _gate_gradients(piece(sums, index) * scales[0], value, gate, scales[1])
                for start, half in zip((0, hidden), halves, strict=True):
                    block.store_both_ways(plain, turned, start + tile * COLUMNS + index * PIECE, half)
            return scales

        block.multiply(d_y, down, finish, begin=lambda: [factors[0], factors[1]])

    factors = jnp.stack([d_y.unit * down.unit * projected.unit / unit, projected.unit])
    launch = shape.kernel(fp8_gate_gradient, [((tokens, 2 * hidden), WIDE), ((2 * hidden, tokens), WIDE)], FINE, WIDE)
    plain, turned = launch(factors, d_y.values, down.values, projected.values)
    return Scaled(plain, unit), Scaled(turned, unit)
