"""The RMS norm at the start of a residual branch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend
from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref
from pallas_kernels.rowwise import tiles
from pallas_kernels.rowwise.tiles import COLUMNS, WARPS

EPSILON = 1e-5
ROWS = 32  # A block sums the scale's gradient over these, in registers.
MAX_WIDTH = 1024  # A wider row's operands would spill.
LEAST_SCALE = 1e-20  # A smaller one is raised to this in training, so that it can be divided out again.


@jax.checkpoint  # The backward pass keeps the input, and none of the float32 intermediates.
def rms_norm(x: Float[Array, "*tokens width"], scale: Float[Array, " width"]) -> Float[Array, "*tokens width"]:
    """Scales each token to a root mean square of one, then each channel by `scale`."""
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + EPSILON) * scale).astype(x.dtype)


def branch_norm(
    x: Float[Array, "*tokens width"],
    scale: Float[Array, " width"],
    *,
    backend: Backend = "auto",
    keep_output: bool = False,
) -> tuple[Float[Array, "*tokens width"], Float[Array, "*tokens width"]]:
    """`x` itself, to add the branch to, and its `rms_norm`. One kernel then takes the gradients of both.

    With `keep_output`, that kernel reads the rounded norm in place of `x`. If a matmul keeps the norm for its own
    gradient anyway, `x` then takes no memory, and the branch is added to it in place.
    """
    if scale.shape != x.shape[-1:]:
        raise ValueError(f"scale must have shape {x.shape[-1:]}, but has {scale.shape}")
    if tiles.uses_kernel("the branch norm", backend, x, rows=ROWS, columns=COLUMNS, most=MAX_WIDTH):
        return _pallas(x, scale.astype(jnp.float32), keep_output)
    return x, rms_norm(x, scale)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _pallas(x: Array, scale: Array, keep_output: bool) -> tuple[Array, Array]:
    return x, rms_norm(x, scale)


def _forward(x: Array, scale: Array, keep_output: bool) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    scale = jnp.where(jnp.abs(scale) < LEAST_SCALE, LEAST_SCALE, scale)
    flat = x.reshape(-1, len(scale))

    def branch_norm(scale: Ref, x: Ref, normed: Ref, factors: Ref, factors_s: Ref) -> None:
        scales = _scales(scale)

        @pl.loop(0, ROWS // WARPS, unroll=2)
        def _(done: Array) -> None:
            own = _own_rows(done)
            wide = tiles.load(x.at[own])
            factor = lax.rsqrt(_mean(wide * wide) + EPSILON)
            normed[own] = (wide * tiles.spread(factor, wide.shape, 0) * scales).astype(x.dtype)
            factors_s[pl.ds(done * WARPS, WARPS)] = factor

        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(factors_s, factors.at[pl.ds(lax.axis_index("block") * ROWS, ROWS)])
        plgpu.wait_smem_to_gmem(0)

    write = [(flat.shape, x.dtype), ((len(flat),), jnp.float32)]
    normed, factors = _by_rows(branch_norm, write, plgpu.SMEM((ROWS,), jnp.float32))(scale, flat)
    return (x, normed.reshape(x.shape)), (scale, factors, normed if keep_output else flat)


def _backward(keep_output: bool, saved: tuple[Array, ...], cotangents: tuple[Array, Array]) -> tuple[Array, Array]:
    rows, width = saved[-1].shape

    def branch_norm_gradients(
        scale: Ref, factors: Ref, kept: Ref, d_stream: Ref, d_normed: Ref, d_x: Ref, d_scale: Ref
    ) -> None:
        scales = _scales(scale)

        def step(done: Array, total: Array) -> Array:
            own = _own_rows(done)
            wide, stream, gradient = (tiles.load(ref.at[own]) for ref in (kept, d_stream, d_normed))
            factor = tiles.spread(mosaic.load_direct(factors.at[own], tiles.LAYOUT.reduce(1)), wide.shape, 0)
            unit, d_unit = wide / scales if keep_output else wide * factor, gradient * scales
            along = tiles.spread(_mean(d_unit * unit), wide.shape, 0)
            d_x[own] = (stream + factor * (d_unit - unit * along)).astype(d_x.dtype)
            return total + gradient * unit

        zeros = plgpu.layout_cast(jnp.zeros(scales.shape, jnp.float32), tiles.LAYOUT)
        d_scale[lax.axis_index("block")] = lax.fori_loop(0, ROWS // WARPS, step, zeros).sum(axis=0)

    write = [((rows, width), saved[-1].dtype), ((rows // ROWS, width), jnp.float32)]
    d_x, d_scale = _by_rows(branch_norm_gradients, write)(*saved, *(d.reshape(rows, width) for d in cotangents))
    return d_x.reshape(cotangents[0].shape), d_scale.sum(axis=0)


_pallas.defvjp(_forward, _backward)


def _by_rows(body: Callable[..., None], write: list[Any], *scratch: Any) -> Any:
    return mosaic.kernel(body, write, {"block": write[0][0][0] // ROWS}, tiles.COMPILER_PARAMS, scratch_types=scratch)


def _own_rows(done: Array) -> Any:
    return pl.ds(lax.axis_index("block") * ROWS + done * WARPS, WARPS)


def _scales(scale: Ref) -> Array:
    return tiles.spread(mosaic.load_direct(scale, tiles.LAYOUT.reduce(0)), (WARPS, *scale.shape), 1)


def _mean(tile: Array) -> Array:
    return tile.sum(axis=1) * (1 / tile.shape[1])
